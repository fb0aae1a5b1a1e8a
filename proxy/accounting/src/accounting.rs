//! What a server's models have in common: the clock, the quotas, the ledger and the traces.

use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use brim_backend::{Error, ErrorKind};
use brim_ledger::Recorder;
use brim_meter::Recent;
use tokio::sync::watch;

use crate::account::Account;
use crate::books::Books;
use crate::metrics;
use crate::quota::{Budget, QuotaUsage};
use crate::settings::{Deployment, Settings, Terms};
use crate::traces::Traces;

/// How often reports are applied when nobody reads, to keep the channels short and the ledger current.
const CATCH_UP_PERIOD: Duration = Duration::from_millis(50);

pub struct Accounting {
    pub(crate) quotas: QuotaUsage,
    pub(crate) traces: Option<Traces>,
    /// True once open requests must give up. Each request's tracker holds a receiver.
    pub(crate) closing: watch::Sender<bool>,
    /// Requests with no valid key, which belong to no tenant: ever, and recently.
    pub(crate) unauthorized: watch::Sender<(u64, Recent<f64>)>,
    /// Why the config file is not the one in use.
    pub(crate) rejected_config: watch::Sender<Option<String>>,
    settings: watch::Sender<Settings>,
    /// In the order in which they were opened. Their backends own them.
    books: watch::Sender<Vec<Weak<Books>>>,
    ledger: Option<Arc<Recorder>>,
    started: Instant,
    /// It applies reports when nobody reads, and ends before this is dropped only by a panic.
    thread: OnceLock<JoinHandle<()>>,
}

impl Accounting {
    /// `is_charged` says whether a model's requests count against budgets by their charge, and not their cost.
    pub fn start(
        settings: Settings,
        ledger: Option<brim_ledger::Options>,
        is_charged: impl Fn(&str) -> bool,
    ) -> Result<Arc<Self>> {
        let ledger = ledger.map(Recorder::start).transpose()?;
        let quotas = match &ledger {
            Some(ledger) => QuotaUsage::from_ledger(ledger, is_charged)?,
            None => QuotaUsage::default(),
        };
        let accounting = Arc::new(Self {
            quotas,
            traces: Traces::from_environment()?,
            closing: watch::Sender::new(false),
            unauthorized: watch::Sender::default(),
            rejected_config: watch::Sender::default(),
            settings: watch::Sender::new(settings),
            books: watch::Sender::default(),
            ledger: ledger.map(Arc::new),
            started: Instant::now(),
            thread: OnceLock::new(),
        });
        let weak = Arc::downgrade(&accounting);
        let thread = std::thread::Builder::new().name("brim-accounting".into());
        let thread = thread.spawn(move || {
            while let Some(all) = weak.upgrade().map(|accounting| accounting.all_books()) {
                for books in all {
                    drop(books.catch_up());
                    books.histograms.run_upkeep();
                }
                std::thread::sleep(CATCH_UP_PERIOD);
            }
        })?;
        accounting.thread.get_or_init(|| thread);
        Ok(accounting)
    }

    /// They stay open for as long as anything holds them.
    pub fn open_books(&self, deployment: Deployment, terms: Terms) -> Result<Arc<Books>> {
        let books = Books::open(deployment, terms, self.started, self.ledger.as_deref())?;
        let books = Arc::new(books);
        (books.catch_up().stats).add_tenants(&self.settings.borrow().tenants);
        self.books.send_modify(|all| {
            all.retain(|other| other.strong_count() > 0);
            all.push(Arc::downgrade(&books));
        });
        Ok(books)
    }

    pub fn configure(&self, settings: Settings) {
        for books in self.all_books() {
            books.catch_up().stats.add_tenants(&settings.tenants);
        }
        self.settings.send_replace(settings);
        self.rejected_config.send_replace(None);
    }

    pub fn reject_config(&self, cause: String) {
        self.rejected_config.send_replace(Some(cause));
    }

    pub fn count_unauthorized(&self) {
        self.unauthorized.send_modify(|(ever, recent)| {
            *ever += 1;
            recent.add(self.now(), 1.0);
        });
    }

    pub fn ledger(&self) -> Option<Arc<Recorder>> {
        self.ledger.clone()
    }

    /// Fails once a thread that keeps the books has died.
    pub fn check_live(&self) -> Result<(), Error> {
        if self.thread.get().is_some_and(JoinHandle::is_finished) {
            let message = "the accounting thread has died; see the server's log";
            return Err(Error::new(ErrorKind::Stopping, message));
        }
        if self.ledger.as_deref().is_some_and(Recorder::has_died) {
            let message = "the ledger's thread has died; see the server's log";
            return Err(Error::new(ErrorKind::Stopping, message));
        }
        Ok(())
    }

    /// Fails while requests must be refused because their receipts can't be stored.
    pub fn check_ledger(&self) -> Result<(), Error> {
        if self.settings.borrow().needs_ledger && self.ledger_is_failing() {
            let message = "the server can't write its ledger, and takes no request until it can";
            return Err(Error::new(ErrorKind::LedgerFailing, message));
        }
        Ok(())
    }

    /// Whether one more request would leave half of the tenant's concurrency and burst for its others.
    pub fn has_spare_quota(&self, account: &Account) -> bool {
        self.quotas.has_spare(account, self.now())
    }

    pub fn budgets(&self, account: &Account) -> Vec<Budget> {
        self.quotas.budgets(account, jiff::Timestamp::now())
    }

    pub(crate) fn all_budgets(&self) -> Vec<(Arc<str>, Budget)> {
        let mut all = Vec::new();
        for account in &self.settings.borrow().tenants {
            let budgets = self.budgets(account).into_iter();
            all.extend(budgets.map(|budget| (account.tenant.clone(), budget)));
        }
        all.sort_by(|a, b| a.0.cmp(&b.0));
        all
    }

    /// In Prometheus's text format.
    pub fn metrics(&self) -> String {
        metrics::page(self)
    }

    /// Only the gauges that routers poll. They say nothing of tenants or money.
    pub fn router_metrics(&self) -> String {
        metrics::router_page(self)
    }

    /// The requests that are not booked yet.
    pub fn open_requests(&self) -> usize {
        self.closing.receiver_count()
    }

    /// Resolves when no request is open.
    pub async fn drained(&self) {
        self.closing.closed().await;
    }

    /// Tells open requests to give up, and to book what they have used so far.
    pub fn abandon_requests(&self) {
        self.closing.send_replace(true);
    }

    /// Writes what the ledger and the trace collector still lack. It blocks on the disk and the network.
    pub fn close(&self) {
        let all = self.all_books();
        let place = |books: &Arc<Books>| books.catch_up().stats.deployment.place.clone();
        let places: Vec<_> = all.iter().map(place).collect();
        for (books, place) in all.iter().zip(&places) {
            let models = places.iter().filter(|other| *other == place).count();
            books.close(1.0 / models as f64);
        }
        self.ledger.iter().for_each(|ledger| ledger.close());
        self.traces.iter().for_each(Traces::close);
    }

    /// The server's clock.
    pub(crate) fn now(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn ledger_is_failing(&self) -> bool {
        self.ledger.as_deref().is_some_and(Recorder::is_failing)
    }

    /// Of the models that are served now.
    pub(crate) fn books(&self) -> Vec<Arc<Books>> {
        let mut all = self.all_books();
        all.retain(|books| !books.is_retired());
        all
    }

    fn all_books(&self) -> Vec<Arc<Books>> {
        self.books
            .borrow()
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }
}
