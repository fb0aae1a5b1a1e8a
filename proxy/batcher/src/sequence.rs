//! One request's state. Its fields are grouped by the part of the batcher that writes them.

use std::ops::Range;
use std::time::Duration;

use brim_meter::{RequestUsage, Targets, Work};
use brim_step::{Handshake, Sampling, Step, TokenId};

use crate::cache::{Cache, Tables};
use crate::crashes::CrashCount;
use crate::deadline::Deadlines;
use crate::fair_share::TenantId;
use crate::logits::LogitsProcessor;
use crate::request::{Class, Ending, Request, RequestId};
use crate::speculation::NgramMatch;
use crate::waiting::SubQueueId;

pub struct Sequence {
    pub id: RequestId,
    pub class: Class,
    pub tenant: TenantId,
    /// The prompt, then the output so far.
    pub tokens: Vec<TokenId>,
    pub prompt_len: usize,
    /// Prompt positions whose next token still needs a log-probability.
    pub unscored: Range<usize>,
    pub params: Params,
    pub kv: KvState,
    pub scheduled: Scheduled,
    pub queueing: Queueing,
    pub deadlines: Deadlines,
    pub ngram: Option<NgramMatch>,
    pub logits_processor: Option<Box<LogitsProcessor>>,
    pub crashes: CrashCount,
    pub usage: RequestUsage,
}

/// Fixed by the request and the model. Lengths include the prompt.
pub struct Params {
    min_len: usize,
    max_len: usize,
    ignore_end: bool,
    stop_tokens: Vec<TokenId>,
    sampling: Sampling,
    window: Option<usize>,
    shares_prompt: bool,
    second_text: Option<usize>,
    /// Whether its prompt must be one chunk.
    pub is_whole: bool,
    pub is_admitted: bool,
}

/// Written when blocks are allocated, filled or freed.
pub struct KvState {
    pub tables: Tables,
    /// Positions whose keys and values, or whose state, are in `tables`.
    pub computed: usize,
    /// The most that `computed` has ever been. Before admission, the cache hit at arrival.
    pub max_computed: usize,
}

/// Written by the scheduler for each step.
#[derive(Default)]
pub struct Scheduled {
    /// Positions to compute in the current step, draft tokens aside.
    pub rows: usize,
    /// The same for the step after it, if that has been planned ahead.
    pub next_rows: usize,
    pub drafts: Vec<TokenId>,
    pub was_in_last_step: bool,
}

/// Set on submission, for the waiting queue and for fair sharing.
#[derive(Clone, Copy, Default)]
pub struct Queueing {
    /// The latest start that meets its TTFT target. Zero once it has output, which puts it first.
    pub latest_start: Duration,
    pub expires: Duration,
    /// The device time that it adds to its tenant's backlog. Zero for flex.
    pub expected_time: Duration,
}

impl Sequence {
    pub fn new(
        request: Request,
        tenant: TenantId,
        defaults: Targets,
        engine: &Handshake,
        cache: &Cache,
    ) -> Self {
        let (prompt_len, extras) = (request.prompt.len(), request.extras);
        // The last token is never computed, so it needs no room in the pool.
        let room = (engine.capacity.longest_sequence(&engine.shape) + 1).min(engine.shape.context);
        let tables = Tables::new(tenant, extras.cache_salt, prompt_len, extras.shares_prompt);
        let last = prompt_len - 1;
        let unscored = if extras.scores_prompt { 0 } else { last }..last;
        let cached = cache.cached_tokens(&tables, &request.prompt[..unscored.start]);
        Self {
            id: request.id,
            class: request.class,
            tenant,
            prompt_len,
            unscored,
            params: Params {
                min_len: prompt_len.saturating_add(request.min_tokens),
                max_len: prompt_len.saturating_add(request.max_tokens).min(room),
                ignore_end: request.ignore_end,
                sampling: request.sampling,
                window: engine.shape.window,
                shares_prompt: extras.shares_prompt,
                second_text: extras.second_text,
                is_whole: engine.shape.needs_whole_prompts(),
                is_admitted: extras.is_admitted,
                stop_tokens: extras.stop_tokens,
            },
            kv: KvState {
                max_computed: cached,
                computed: 0,
                tables,
            },
            scheduled: Scheduled::default(),
            queueing: Queueing::default(),
            deadlines: Deadlines::new(request.arrived, request.targets, defaults),
            ngram: None,
            logits_processor: LogitsProcessor::new(extras.logits, &request.prompt),
            crashes: CrashCount::default(),
            usage: RequestUsage::default(),
            tokens: request.prompt,
        }
    }

    /// What it adds to its tenant's backlog until it ends.
    pub fn backlog(&self) -> (TenantId, Duration) {
        (self.tenant, self.queueing.expected_time)
    }

    pub fn sub_queue(&self) -> SubQueueId {
        (self.class, self.tenant)
    }

    pub fn has_output(&self) -> bool {
        self.tokens.len() > self.prompt_len
    }

    /// Whether its request has no output yet, and so can still be turned away.
    pub fn may_be_shed(&self) -> bool {
        !self.has_output() && !self.params.is_admitted
    }

    pub fn is_decoding(&self) -> bool {
        self.has_output() && self.kv.computed + 1 == self.tokens.len()
    }

    pub fn is_scheduled(&self) -> bool {
        self.scheduled.rows > 0
    }

    pub fn holds_blocks(&self) -> bool {
        !self.kv.tables.is_empty()
    }

    /// The work up to its next token. Before admission, this counts on the cache hit at arrival.
    pub fn remaining(&self) -> Work {
        let start = match self.usage.admitted {
            Some(_) => self.kv.computed,
            None => self.kv.max_computed,
        };
        self.work(start, self.tokens.len() - start, 1 + self.unscored.len())
    }

    /// The work of `rows` positions from `start`, of which `samples` go through the output head.
    pub fn work(&self, start: usize, rows: usize, samples: usize) -> Work {
        Work {
            samples: samples as u64,
            ..Work::positions(start, rows).within(self.params.window)
        }
    }

    /// How many of its next `rows` positions score a token of the prompt.
    pub fn scored_rows(&self, rows: usize) -> usize {
        let end = (self.kv.computed + rows).min(self.unscored.end);
        end.saturating_sub(self.unscored.start)
    }

    /// The work of its next `rows` positions.
    pub fn chunk(&self, rows: usize) -> Work {
        let reaches_end = usize::from(self.kv.computed + rows == self.tokens.len());
        match rows {
            0 => Work::NONE,
            _ => self.work(self.kv.computed, rows, self.scored_rows(rows) + reaches_end),
        }
    }

    /// Its work in the current step, draft tokens included.
    pub fn scheduled_work(&self) -> Work {
        let (rows, drafts) = (self.scheduled.rows, self.scheduled.drafts.len());
        let chunk = self.chunk(rows);
        let work = match drafts {
            0 => chunk,
            _ => self.work(
                self.kv.computed,
                rows + drafts,
                chunk.samples as usize + drafts,
            ),
        };
        Work {
            extra_saves: self.kv.tables.extra_saves().unwrap_or(0) as u64,
            ..work
        }
    }

    /// What one more draft token would add to that.
    pub fn next_draft(&self) -> Work {
        let position = self.tokens.len() + self.scheduled.drafts.len();
        Work {
            kv_reads: 1,
            reads_past_window: 0,
            chunks: 0,
            extra_saves: self.kv.tables.extra_saves().is_some().into(),
            ..self.work(position, 1, 1)
        }
    }

    /// The work of one decode at its present length.
    pub fn decode(&self) -> Work {
        Work::decode(self.tokens.len(), self.params.window)
    }

    /// A chunk's rows share their sampling parameters, so draft tokens can't cross `min_tokens`, and
    /// a sequence with a logits processor gets none.
    pub fn max_drafts(&self) -> usize {
        let (len, params) = (self.tokens.len(), &self.params);
        match self.logits_processor {
            Some(_) => 0,
            None if len < params.min_len => params.min_len.min(params.max_len) - len - 1,
            None => params.max_len - len - 1,
        }
    }

    /// Allocates blocks for all its tokens, if that leaves `spare` blocks.
    pub fn admit(&mut self, cache: &mut Cache, spare: usize, now: Duration) -> bool {
        // The last token is always computed, for its logits. After a preemption, only positions that
        // it had reached come from the cache, so that its cached tokens stay one prefix.
        let reusable = match self.usage.admitted {
            None => &self.tokens[..self.unscored.start],
            Some(_) => &self.tokens[..self.kv.max_computed],
        };
        let Some(cached) = cache.admit(&mut self.kv.tables, reusable, self.tokens.len(), spare)
        else {
            return false;
        };
        self.kv.computed = cached;
        if self.usage.admitted.is_none() {
            self.kv.max_computed = cached;
            self.usage.cached_tokens = cached;
            self.usage.admitted = Some(now);
        }
        true
    }

    /// Grows its tables to hold all its tokens and to compute its next position, if the pools have room.
    pub fn allocate(&mut self, cache: &mut Cache) -> bool {
        cache.grow(&mut self.kv.tables, self.tokens.len(), self.kv.computed)
    }

    /// Whether what it computes next goes into the prefix cache.
    pub fn is_cached(&self, prefix_cache: bool) -> bool {
        !self.params.is_whole && (prefix_cache || (self.params.shares_prompt && !self.has_output()))
    }

    /// Cuts its scheduled chunk to the memory that is free. Returns whether the chunk is whole.
    pub fn reserve_chunk(&mut self, cache: &mut Cache, prefix_cache: bool) -> bool {
        let (start, end) = (self.kv.computed, self.kv.computed + self.scheduled.rows);
        let is_cached = self.is_cached(prefix_cache);
        let reached = cache.reserve_chunk(&mut self.kv.tables, start..end, is_cached);
        self.scheduled.rows = reached - start;
        reached == end
    }

    /// Frees its blocks. When it is admitted again, it recomputes whatever the cache has lost.
    pub fn evict(&mut self, cache: &mut Cache) {
        cache.release(&mut self.kv.tables);
        (self.kv.computed, self.scheduled.rows) = (0, 0);
        self.scheduled.drafts.clear();
    }

    /// Adds its scheduled chunk to the step.
    pub fn write(&self, step: &mut Step) {
        let Scheduled { rows, drafts, .. } = &self.scheduled;
        let (start, end) = (self.kv.computed, self.kv.computed + rows);
        let (scored, next_token) = (self.scored_rows(*rows), self.tokens.get(end).copied());
        let may_end = self.tokens.len() >= self.params.min_len;
        let sampling = (next_token.is_none() || scored > 0).then_some(Sampling {
            may_end,
            ..self.params.sampling
        });
        let blocks = self.kv.tables.blocks_until(end + drafts.len());
        step.push(start, &self.tokens[start..end], blocks, sampling);
        step.set_second_text(self.params.second_text);
        step.add_drafts(drafts);
        self.kv.tables.write(step, start..end + drafts.len());
        if scored > 0 {
            step.score(scored + usize::from(next_token.is_none()), next_token);
        }
        if let (Some(processor), None) = (&self.logits_processor, next_token) {
            processor.write(step, &self.tokens[self.prompt_len..], may_end);
        }
    }

    /// Adds a token without showing it to the logits processor or checking for the end.
    pub fn push_token(&mut self, token: TokenId, now: Duration) {
        self.tokens.push(token);
        self.queueing.latest_start = Duration::ZERO;
        self.deadlines.on_token(now.as_secs_f64());
    }

    pub fn is_at_max_len(&self) -> bool {
        self.has_output() && self.tokens.len() >= self.params.max_len
    }

    /// Adds a sampled token, and says if the request ends with it.
    pub fn append(&mut self, token: TokenId, ends: &[TokenId], now: Duration) -> Option<Ending> {
        self.push_token(token, now);
        if let Some(processor) = &mut self.logits_processor {
            processor.on_output(token);
        }
        let is_end = !self.params.ignore_end && ends.contains(&token);
        if is_end || self.params.stop_tokens.contains(&token) {
            Some(Ending::EndToken)
        } else {
            self.is_at_max_len().then_some(Ending::Length)
        }
    }
}
