//! A device's time, energy and price. Its wall time is billed once, however many models share it.

use std::sync::Arc;

use brim_meter::{EnergyMeter, Power, Prices, State, Totals};
use brim_step::{Counter, Counters};

use crate::books::Books;
use crate::reports::Report;

pub struct DeviceBooks {
    pub prices: Prices,
    energy: EnergyMeter,
    models: Vec<Arc<Books>>,
}

impl DeviceBooks {
    pub fn new(prices: Prices) -> Self {
        Self {
            prices,
            energy: EnergyMeter::default(),
            models: Vec::new(),
        }
    }

    pub fn add(&mut self, model: Arc<Books>) {
        self.models.push(model);
    }

    pub fn remove(&mut self, model: &Arc<Books>) {
        self.models.retain(|other| !Arc::ptr_eq(other, model));
    }

    /// Books `seconds` as spent in `state` for one model, and gives the power that they were booked at.
    pub fn spend(&mut self, model: &Books, state: State, seconds: f64) -> Power {
        let power = self.energy.spend(state, seconds, &self.prices);
        model.send(Report::Time(Totals::of_time(
            state,
            seconds,
            power,
            self.prices.source,
        )));
        power
    }

    /// Books time that is no one model's to all of them equally.
    pub fn share(&mut self, state: State, seconds: f64) {
        let power = self.energy.spend(state, seconds, &self.prices);
        let each = seconds / self.models.len() as f64;
        for model in &self.models {
            model.send(Report::Time(Totals::of_time(
                state,
                each,
                power,
                self.prices.source,
            )));
        }
    }

    pub fn counters(&mut self, counters: Counters) {
        let joules = counters[Counter::EnergyJoules as usize].map(|reading| reading.value);
        let correction_joules = self.energy.observe(joules, &self.prices);
        for model in &self.models {
            model.send(Report::Counters {
                counters,
                energy: self.energy.clone(),
                correction_joules: correction_joules / self.models.len() as f64,
            });
        }
    }
}
