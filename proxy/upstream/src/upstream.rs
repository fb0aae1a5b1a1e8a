//! One model behind its replicas, as a [`Backend`].

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use brim_accounting::{Accounting, Books, Deployment, Outcome, PromptSize, RequestTracker, Terms};
use brim_backend::{Backend, ChoiceEvent, Error, ErrorKind, Generation, Input, Request, TokenId};
use brim_batcher::{Class, Limit, Tenant};
use brim_meter::{Prices, TimeSource};
use brim_schedule::{Job, Replica, Scheduler, lock, prefix_hashes};
use brim_workers::{INLINE_BYTES, Workers};
use futures::future::BoxFuture;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;

use crate::relay::Relay;
use crate::reply::{Asked, Reply};
use crate::server::{Hardware, Server};
use crate::shared::{Link, Settings, Shared};
use crate::tally::Tally;
use crate::watcher::Watcher;
use crate::wire::{Facts, FindShape, Outgoing, Wanted};

/// How often the queue is looked at when no chunk comes.
const TICK: Duration = Duration::from_millis(50);
/// How many chunks a request may be ahead of its client.
const READ_AHEAD: usize = 256;

/// One replica, before its model is served.
pub struct Connected {
    pub server: Arc<Server>,
    pub hardware: Hardware,
    pub prices: Prices,
    /// `None` if it was down.
    pub facts: Option<Facts>,
}

pub struct Upstream {
    shared: Arc<Shared>,
    workers: Workers,
    next_id: AtomicU64,
}

fn terms(prices: Prices, settings: &Settings) -> Terms {
    Terms {
        prices,
        policy: settings.batching.policy.name(),
        targets: settings.batching.targets,
        batch_limits: settings.batching.assumed_limits(),
    }
}

impl Upstream {
    /// There must be at least one replica.
    pub fn start(
        name: &str,
        replicas: Vec<Connected>,
        (wanted, find_shape): (Wanted, FindShape),
        settings: Settings,
        accounting: &Accounting,
        workers: Workers,
    ) -> Result<Self> {
        let (mut links, mut scheduled, mut described) = (Vec::new(), Vec::new(), Vec::new());
        for Connected {
            server,
            hardware,
            prices,
            facts,
        } in replicas
        {
            let place = server.client.address.to_string();
            let deployment = Deployment {
                is_gpu: hardware.is_gpu,
                peaks: hardware.peaks.map(|peaks| (peaks, "table")),
                time_source: TimeSource::Estimated,
                step_limits: Limit::described(),
                ..Deployment::named(name, Some(place.clone()), &place)
            };
            let books = accounting.open_books(deployment.clone(), terms(prices, &settings))?;
            let (timeline, status) = (server.timeline.clone(), server.status.subscribe());
            scheduled.push(Replica::new(
                books.clone(),
                timeline,
                status,
                &settings.batching,
            ));
            links.push(Link {
                server,
                books,
                facts: watch::Sender::new(None),
            });
            described.push((deployment, hardware, facts));
        }
        let now = links[0].books.now().as_secs_f64();
        let shared = Arc::new(Shared {
            name: name.into(),
            links,
            scheduler: Scheduler::new(scheduled, settings.batching, now).into(),
            settings: watch::Sender::new(settings),
            stopping: watch::Sender::new(false),
        });
        for (index, (deployment, hardware, facts)) in described.into_iter().enumerate() {
            let watcher = Watcher {
                shared: Arc::downgrade(&shared),
                index,
                deployment,
                hardware,
                wanted: wanted.clone(),
                find_shape: find_shape.clone(),
            };
            let is_known = facts.map(|facts| watcher.learn(&shared, facts)).is_some();
            tokio::spawn(watcher.run(is_known));
        }
        let weak = Arc::downgrade(&shared);
        tokio::spawn(async move {
            while weak
                .upgrade()
                .map(|shared| shared.scheduler().tick(shared.now().as_secs_f64()))
                .is_some()
            {
                tokio::time::sleep(TICK).await;
            }
        });
        Ok(Self {
            shared,
            workers,
            next_id: 1.into(),
        })
    }

    /// One for each replica.
    pub fn books(&self) -> impl Iterator<Item = &Arc<Books>> {
        self.shared.links.iter().map(|link| &link.books)
    }

    /// With the prices of each replica.
    pub fn configure(&self, settings: Settings, prices: impl IntoIterator<Item = Prices>) {
        for (link, prices) in self.shared.links.iter().zip(prices) {
            link.server.set_prices(prices);
            link.books.configure(terms(prices, &settings));
        }
        self.shared
            .scheduler()
            .configure(settings.batching, &settings.tenants);
        self.shared.settings.send_replace(settings);
    }

    /// A replica that is up, for what needs no place in its batch.
    fn any_replica(&self) -> Result<(&Server, Arc<Facts>), Error> {
        let scheduler = self.shared.scheduler();
        let found = (self.shared.links.iter().zip(&scheduler.replicas))
            .filter(|(_, replica)| replica.is_up())
            .filter_map(|(link, _)| Some((&*link.server, link.facts.borrow().clone()?)))
            .next();
        found.ok_or_else(|| {
            Error::new(
                ErrorKind::Stopping,
                format!("no upstream of {} is up", self.shared.name),
            )
        })
    }

    async fn relay(
        &self,
        request: Request,
        tracker: &mut RequestTracker,
        events: mpsc::Sender<ChoiceEvent>,
    ) -> Result<Relay, Error> {
        tracker.trace(&request);
        let (is_verbatim, is_streamed) = (request.verbatim.is_some(), request.streamed);
        let bytes = request
            .verbatim
            .as_ref()
            .map_or(usize::MAX, |verbatim| verbatim.json.len());
        let tenant = tracker.account().tenant.clone();
        let read = move || {
            let outgoing = Outgoing::new(request)?;
            let prompt = outgoing.prompt();
            let hashes = prefix_hashes((tenant, outgoing.salt()), prompt.as_bytes());
            Ok((
                outgoing,
                Outgoing::size(&prompt),
                (hashes.into(), prompt.len()),
            ))
        };
        let (outgoing, (text_bytes, tokens), prefix) = match bytes <= INLINE_BYTES {
            true => read()?,
            false => {
                self.workers
                    .for_tenant(&tracker.account().tenant)
                    .run(bytes, read)
                    .await?
            }
        };
        let text_bytes = text_bytes + outgoing.pooling.map_or(0, |pooling| pooling.repeated_bytes);
        let (size, account) = (
            brim_schedule::PromptSize { text_bytes, tokens },
            tracker.account(),
        );
        if outgoing.names_adapter && account.quota.models.is_some() {
            let problem =
                "is not for a key that is limited to some models; name the adapter in model";
            return Err(Error::invalid("lora_path", problem));
        }
        let job = Job {
            id: self.next_id.fetch_add(1, Relaxed),
            tenant: Tenant {
                name: account.tenant.clone(),
                weight: account.weight,
            },
            class: Class::ALL[tracker.service_tier() as usize],
            arrived: tracker.arrived().as_secs_f64(),
            targets: tracker.targets,
            size,
            prompts: outgoing.prompts,
            choices: outgoing.prompts * outgoing.n,
            max_tokens: outgoing.max_tokens,
            prefix,
            is_streamed: outgoing.is_streamed,
            has_tools: outgoing.has_tools,
            tried: Vec::new(),
        };
        tracker.prompt_tokens = self.shared.scheduler().prompt_tokens(size);
        let asked = Asked {
            id: tracker.response_id().into(),
            model: self.shared.name.clone(),
            is_chat: outgoing.is_chat,
            is_verbatim,
            is_streamed,
            wants_usage: outgoing.wants_usage,
            wants_running_usage: outgoing.wants_running_usage,
        };
        Ok(Relay {
            shared: self.shared.clone(),
            tally: Tally::new(outgoing.prompts, outgoing.n, tracker.arrived()),
            reply: Reply::new(&asked),
            outgoing,
            asked,
            job,
            events,
            prompt_tokens: tracker.prompt_tokens,
            reserved_tokens: 0,
            usage: tracker.unserved(),
            has_sent: false,
            used: None,
        })
    }

    /// Weighs the most that a request could cost against its tenant's budgets. An upstream may ignore a
    /// limit, so tokens past it are reserved one at a time.
    fn reserve(&self, relay: &mut Relay, tracker: &mut RequestTracker) -> Result<(), Error> {
        tracker.reserve_by_token()?;
        relay.usage = tracker.unserved();
        let (outgoing, context) = (&relay.outgoing, self.max_model_len().unwrap_or(usize::MAX));
        // An answer that is not streamed can't be cut short.
        let unseen = self.max_model_len().filter(|_| !outgoing.is_streamed);
        if let Some(most) = outgoing.max_tokens.or(unseen) {
            let size = PromptSize {
                prompt_tokens: tracker.prompt_tokens / outgoing.prompts,
                choices: outgoing.n,
                output_tokens: most.min(context).min(1 << 22),
            };
            tracker.reserve(&vec![size; outgoing.prompts])?;
            relay.reserved_tokens = size.output_tokens * relay.job.choices + 1;
        }
        Ok(())
    }
}

impl Backend for Upstream {
    type Tracker = RequestTracker;

    fn max_model_len(&self) -> Option<usize> {
        (self.shared.links.iter())
            .filter_map(|link| link.facts.borrow().as_ref()?.context)
            .min()
    }

    fn generate(
        &self,
        request: Request,
        mut tracker: RequestTracker,
    ) -> BoxFuture<'_, Result<Generation, Error>> {
        Box::pin(async move {
            let (events, receiver) = mpsc::channel(READ_AHEAD);
            let relay = self.relay(request, &mut tracker, events).await;
            let mut relay = relay.inspect_err(|error| tracker.refuse(Outcome::Invalid, error))?;
            let reserved = self.reserve(&mut relay, &mut tracker);
            reserved.inspect_err(|error| tracker.refuse(Outcome::Refused, error))?;
            let generation = Generation {
                fingerprint: String::new(),
                choices: relay.job.choices,
                prompt_tokens: tracker.prompt_tokens,
                events: Box::pin(ReceiverStream::new(receiver)),
            };
            tokio::spawn(relay.run(tracker));
            Ok(generation)
        })
    }

    fn tokenize(
        &self,
        _: &str,
        input: Input,
        add_special_tokens: bool,
    ) -> BoxFuture<'_, Result<Vec<TokenId>, Error>> {
        Box::pin(async move {
            let (server, facts) = self.any_replica()?;
            server
                .client
                .tokenize(&facts, input, add_special_tokens)
                .await
        })
    }

    fn detokenize(&self, _: &str, tokens: Vec<TokenId>) -> BoxFuture<'_, Result<String, Error>> {
        Box::pin(async move {
            let (server, facts) = self.any_replica()?;
            server.client.detokenize(&facts, tokens).await
        })
    }

    /// Restarting brim mends no upstream.
    fn check_live(&self) -> Result<(), Error> {
        Ok(())
    }

    fn check_ready(&self) -> Result<(), Error> {
        self.any_replica().map(drop)
    }

    fn stop(&self) {
        self.shared.stopping.send_replace(true);
    }

    fn stopped(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            drop(
                self.shared
                    .stopping
                    .subscribe()
                    .wait_for(|&is_stopping| is_stopping)
                    .await,
            );
            self.shared.stopping.closed().await;
            (self.shared.links.iter()).for_each(|link| lock(&link.server.timeline).catch_up());
        })
    }
}
