//! One request's progress.

use std::ops::Range;
use std::time::Duration;

use brim_meter::{Tab, Targets, Work};
use brim_step::{BLOCK_TOKENS, Handshake, Sampling, Step, TokenId};

use crate::blocks::{BlockPool, BlockTable};
use crate::deadline::Deadlines;
use crate::queue::LaneId;
use crate::request::{Class, Ending, Request, RequestId};
use crate::shares::AccountId;
use crate::speculation::Quote;
use crate::steering::Steerer;
use crate::suspicion::Suspicion;

pub struct Sequence {
    pub id: RequestId,
    pub class: Class,
    pub account: AccountId,
    /// The prompt, then the output so far.
    pub known: Vec<TokenId>,
    /// Positions whose keys and values are in `table`.
    pub computed: usize,
    /// The most that `computed` has ever been. Before that, what the cache held at arrival.
    pub furthest: usize,
    /// Positions that the step in hand computes.
    pub planned: usize,
    /// Positions that the step after it is to compute, if that has been planned.
    pub planned_ahead: usize,
    /// Guesses at its next tokens, which the step in hand computes too.
    pub drafts: Vec<TokenId>,
    pub quote: Option<Quote>,
    pub was_in_last_step: bool,
    pub suspicion: Suspicion,
    pub table: BlockTable,
    pub tab: Tab,
    pub deadlines: Deadlines,
    /// Its place in its lane: see [`crate::queue::Lane`]. Zero, the front, once it has a token.
    pub latest_start: Duration,
    pub expires: Duration,
    /// The device time that it was expected to take. Flex claims none.
    pub claim: Duration,
    pub prompt_len: usize,
    /// Positions whose next token is yet to be scored.
    pub unscored: Range<usize>,
    pub shares_prompt: bool,
    pub steerer: Option<Box<Steerer>>,
    pub window: Option<usize>,
    min_len: usize,
    max_len: usize,
    ignore_end: bool,
    sampling: Sampling,
}

impl Sequence {
    pub fn new(
        request: Request,
        account: AccountId,
        usual: Targets,
        engine: &Handshake,
        pool: &BlockPool,
    ) -> Self {
        let prompt_len = request.prompt.len();
        // The last token is never computed, so it needs no room in the pool.
        let room = (engine.capacity.kv_blocks * BLOCK_TOKENS + 1).min(engine.shape.context);
        let table = BlockTable::of(account);
        let unscored = if request.extras.scores_prompt {
            0
        } else {
            prompt_len - 1
        }..prompt_len - 1;
        Self {
            id: request.id,
            class: request.class,
            account,
            computed: 0,
            furthest: pool
                .cached(&table, &request.prompt[..unscored.start])
                .count()
                * BLOCK_TOKENS,
            planned: 0,
            planned_ahead: 0,
            drafts: Vec::new(),
            quote: None,
            was_in_last_step: false,
            suspicion: Suspicion::default(),
            unscored,
            shares_prompt: request.extras.shares_prompt,
            steerer: Steerer::new(request.extras.steering, &request.prompt),
            window: engine.shape.window,
            known: request.prompt,
            table,
            tab: Tab::default(),
            deadlines: Deadlines::new(request.arrived, request.targets, usual),
            latest_start: Duration::ZERO,
            expires: Duration::MAX,
            claim: Duration::ZERO,
            prompt_len,
            min_len: prompt_len.saturating_add(request.min_tokens),
            max_len: prompt_len.saturating_add(request.max_tokens).min(room),
            ignore_end: request.ignore_end,
            sampling: request.sampling,
        }
    }

    pub fn lane(&self) -> LaneId {
        (self.class, self.account)
    }

    pub fn has_answered(&self) -> bool {
        self.answered() > 0
    }

    pub fn answered(&self) -> usize {
        self.known.len() - self.prompt_len
    }

    pub fn is_decoding(&self) -> bool {
        self.has_answered() && self.computed + 1 == self.known.len()
    }

    /// The work up to its next token, as far as the cache is known to help.
    pub fn remaining(&self) -> Work {
        let start = if self.tab.admitted.is_some() {
            self.computed
        } else {
            self.furthest
        };
        Work {
            samples: 1 + self.unscored.len() as u64,
            ..self.positions(start, self.known.len() - start)
        }
    }

    pub fn positions(&self, start: usize, count: usize) -> Work {
        Work::positions(start, count).within(self.window)
    }

    /// How many of its next `rows` positions score a token of the prompt.
    pub fn scored_rows(&self, rows: usize) -> usize {
        (self.computed + rows)
            .min(self.unscored.end)
            .saturating_sub(self.unscored.start)
    }

    /// The work of its next `rows` positions.
    pub fn chunk(&self, rows: usize) -> Work {
        match rows {
            0 => Work::default(),
            _ => Work {
                samples: self.scored_rows(rows) as u64
                    + u64::from(self.computed + rows == self.known.len()),
                ..self.positions(self.computed, rows)
            },
        }
    }

    /// The work of the step in hand, with that many of its drafts.
    pub fn with_drafts(&self, drafts: usize) -> Work {
        Work {
            samples: self.chunk(self.planned).samples + drafts as u64,
            ..self.positions(self.computed, self.planned + drafts)
        }
    }

    /// All of a chunk's tokens are sampled alike, so drafts stop where the answer may begin to end.
    pub fn room_for_drafts(&self) -> usize {
        if self.steerer.is_some() {
            return 0;
        }
        let end = if self.known.len() < self.min_len {
            self.min_len.min(self.max_len)
        } else {
            self.max_len
        };
        end - self.known.len() - 1
    }

    /// The work of one decode at its present length.
    pub fn decode(&self) -> Work {
        Work {
            samples: 1,
            ..self.positions(self.known.len() - 1, 1)
        }
    }

    /// Takes blocks for every known token, if that leaves `spare` blocks.
    pub fn admit(&mut self, pool: &mut BlockPool, spare: usize, now: Duration) -> bool {
        // The last known token is computed for its logits. On resuming, positions that this request
        // never reached aren't taken from the cache, so that its cached tokens stay one prefix.
        let first_time = self.tab.admitted.is_none();
        let reusable = if first_time {
            self.unscored.start
        } else {
            self.furthest
        };
        let Some(cached) = pool.admit(
            &mut self.table,
            &self.known[..reusable],
            self.known.len(),
            spare,
        ) else {
            return false;
        };
        self.computed = cached;
        if first_time {
            self.furthest = cached;
            self.tab.cached_tokens = cached;
            self.tab.admitted = Some(now);
        }
        true
    }

    /// Gives up its blocks. Admitting it again recomputes whatever the cache has lost by then.
    pub fn evict(&mut self, pool: &mut BlockPool) {
        pool.release(&mut self.table);
        (self.computed, self.planned) = (0, 0);
        self.drafts.clear();
    }

    /// Adds its planned positions.
    pub fn write(&self, step: &mut Step) {
        let end = self.computed + self.planned;
        let (scored, follower) = (self.scored_rows(self.planned), self.known.get(end).copied());
        let sampling = (follower.is_none() || scored > 0).then_some(Sampling {
            may_end: self.known.len() >= self.min_len,
            ..self.sampling
        });
        let blocks = &self.table.blocks()[..(end + self.drafts.len()).div_ceil(BLOCK_TOKENS)];
        step.push(
            self.computed,
            &self.known[self.computed..end],
            blocks,
            sampling,
        );
        step.add_drafts(&self.drafts);
        if scored > 0 {
            step.score(scored + usize::from(follower.is_none()), follower);
        }
        if let (Some(steerer), None) = (&self.steerer, follower) {
            steerer.write(step);
        }
    }

    pub fn push_token(&mut self, token: TokenId, now: Duration) {
        self.known.push(token);
        self.latest_start = Duration::ZERO;
        self.deadlines.token(now.as_secs_f64());
    }

    pub fn is_at_length(&self) -> bool {
        self.has_answered() && self.known.len() >= self.max_len
    }

    pub fn append(
        &mut self,
        token: TokenId,
        end_tokens: &[TokenId],
        now: Duration,
    ) -> Option<Ending> {
        self.push_token(token, now);
        self.steerer
            .iter_mut()
            .for_each(|steerer| steerer.answered(token));
        if !self.ignore_end && end_tokens.contains(&token) {
            Some(Ending::EndToken)
        } else {
            self.is_at_length().then_some(Ending::Length)
        }
    }
}
