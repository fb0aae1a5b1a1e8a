//! One upstream server's wall time. Each moment is idle, or is shared equally among the requests that the
//! server has: those of each of brim's models, and those that bypassed brim.
//!
//! A model's share builds up here until its steps claim it. What they leave is booked as stalled.

use std::sync::Arc;

use brim_accounting::{Books, DeviceBooks};
use brim_meter::{Power, Prices, State};
use brim_step::Counters;

use crate::bypass::Bypass;

struct Model {
    books: Arc<Books>,
    streams: usize,
    /// Unclaimed wall time in which it had a stream, and its share of that time.
    active: f64,
    share: f64,
}

pub struct Timeline {
    pub bypass: Bypass,
    device: DeviceBooks,
    models: Vec<Model>,
    /// The time up to which it is shared out.
    until: f64,
}

impl Timeline {
    pub fn new(prices: Prices) -> Self {
        Self {
            bypass: Bypass::default(),
            device: DeviceBooks::new(prices),
            models: Vec::new(),
            until: 0.0,
        }
    }

    pub fn set_prices(&mut self, prices: Prices) {
        self.catch_up();
        self.device.prices = prices;
    }

    pub fn add(&mut self, books: Arc<Books>) {
        self.advance(books.now().as_secs_f64());
        self.device.add(books.clone());
        self.models.push(Model {
            books,
            streams: 0,
            active: 0.0,
            share: 0.0,
        });
    }

    pub fn remove(&mut self, books: &Arc<Books>) {
        self.set_streams(books, 0, books.now().as_secs_f64());
        self.device.remove(books);
        self.models
            .retain(|model| !Arc::ptr_eq(&model.books, books));
    }

    /// Books the time up to now, for every model.
    pub fn catch_up(&mut self) {
        if let Some(now) = self.models.first().map(|model| model.books.now()) {
            self.advance(now.as_secs_f64());
            self.device.share(State::Idle, 0.0);
        }
    }

    pub fn counters(&mut self, counters: Counters) {
        self.device.counters(counters);
    }

    pub fn set_streams(&mut self, books: &Arc<Books>, streams: usize, now: f64) {
        self.advance(now);
        if let Some(model) = self
            .models
            .iter_mut()
            .find(|model| Arc::ptr_eq(&model.books, books))
        {
            model.streams = streams;
            if streams == 0 {
                self.device.spend(books, State::Stalled, model.share);
                (model.active, model.share) = (0.0, 0.0);
            }
        }
        self.bypass.set_own(self.streams());
    }

    /// Books a model's share of `seconds` of wall time as busy. Gives that share, and its power.
    pub fn claim(&mut self, books: &Arc<Books>, seconds: f64, now: f64) -> (f64, Power) {
        self.advance(now);
        let mut claimed = 0.0;
        let mut models = self.models.iter_mut().filter(|model| model.active > 0.0);
        if let Some(model) = models.find(|model| Arc::ptr_eq(&model.books, books)) {
            let part = (seconds / model.active).min(1.0);
            claimed = part * model.share;
            (model.active, model.share) = ((1.0 - part) * model.active, model.share - claimed);
        }
        (claimed, self.device.spend(books, State::Busy, claimed))
    }

    fn streams(&self) -> usize {
        self.models.iter().map(|model| model.streams).sum()
    }

    fn advance(&mut self, now: f64) {
        let seconds = (now - self.until).max(0.0);
        self.until += seconds;
        let all = self.streams() as f64 + self.bypass.requests;
        if seconds == 0.0 || self.models.is_empty() {
            return;
        } else if all == 0.0 {
            return self.device.share(State::Idle, seconds);
        }
        for model in self.models.iter_mut().filter(|model| model.streams > 0) {
            model.active += seconds;
            model.share += seconds * model.streams as f64 / all;
        }
        if self.bypass.requests > 0.0 {
            self.device
                .share(State::Bypassed, seconds * self.bypass.requests / all);
        }
    }
}
