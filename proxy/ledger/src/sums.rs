//! What a request adds to a total.

use brim_meter::{Prices, Rates, amounts, ratio};

use crate::entry::Entry;

amounts! {
    /// Of some requests. Tokens count only for those that got an answer.
    Sums {
        requests,
        targets_met,
        prompt_tokens,
        cached_tokens,
        completion_tokens,
        useful_flops,
        padding_flops,
        recomputed_flops,
        rejected_flops,
        undelivered_flops,
        saved_flops,
        device_seconds,
        serial_seconds,
        full_batch_seconds,
        saved_seconds,
        joules,
        cost,
        serial_cost,
        full_batch_cost,
        saved_cost,
        charge,
        charged_uncached_tokens,
        charged_cached_tokens,
        charged_output_tokens,
        uncached_charge,
        cached_charge,
        output_charge,
    }
}

impl Sums {
    /// All but the parts of the charge, which only a bill by the price list needs.
    pub(crate) const MAIN: &[&str] = Self::NAMES.split_at(21).0;

    /// Those that a file of that format has.
    pub(crate) fn names_in(format: usize) -> &'static [&'static str] {
        if format < 4 { Self::MAIN } else { Self::NAMES }
    }

    pub fn of(
        Entry {
            bill,
            prices,
            labels,
            ..
        }: &Entry,
    ) -> Self {
        let ([prompt_tokens, cached_tokens, completion_tokens], receipt) =
            (bill.answered_tokens(), &bill.receipt);
        let waste = receipt.wasted_flops_by_cause;
        let mut sums = Self {
            requests: 1.0,
            targets_met: receipt.targets_met.into(),
            prompt_tokens,
            cached_tokens,
            completion_tokens,
            useful_flops: receipt.useful_flops as f64,
            padding_flops: waste.padding as f64,
            recomputed_flops: waste.recomputed as f64,
            rejected_flops: waste.rejected as f64,
            undelivered_flops: waste.undelivered as f64,
            saved_flops: receipt.saved_flops as f64,
            device_seconds: receipt.device_seconds,
            serial_seconds: bill.serial_seconds,
            full_batch_seconds: bill.full_batch_seconds,
            saved_seconds: bill.saved_seconds,
            joules: receipt.joules,
            cost: bill.cost,
            serial_cost: receipt.serial_cost,
            full_batch_cost: receipt.full_batch_cost,
            saved_cost: receipt.saved_cost,
            charge: receipt.charge.unwrap_or(0.0),
            ..Self::default()
        };
        if let Some((tokens, rates)) = bill.charged_tokens.zip(prices.rates) {
            sums.itemise(tokens, &rates, &labels.class);
        }
        sums
    }

    fn itemise(&mut self, [prompt, cached, output]: [f64; 3], rates: &Rates, class: &str) {
        self.charged_uncached_tokens = prompt - cached;
        (self.charged_cached_tokens, self.charged_output_tokens) = (cached, output);
        self.uncached_charge = rates.charge([prompt - cached, 0.0, 0.0], class);
        self.cached_charge = rates.charge([cached, cached, 0.0], class);
        self.output_charge = rates.charge([0.0, 0.0, output], class);
    }

    pub fn wasted_flops(&self) -> f64 {
        self.padding_flops + self.recomputed_flops + self.rejected_flops + self.undelivered_flops
    }

    /// The same requests, all of one class, with either kind of price replaced.
    pub(crate) fn at(mut self, prices: Option<Prices>, rates: Option<Rates>, class: &str) -> Self {
        if let Some(prices) = prices {
            self.cost = prices.usd(self.device_seconds, self.joules);
            let a_second = ratio(self.cost, self.device_seconds).unwrap_or(0.0);
            [self.serial_cost, self.full_batch_cost, self.saved_cost] = [
                self.serial_seconds,
                self.full_batch_seconds,
                self.saved_seconds,
            ]
            .map(|seconds| seconds * a_second);
        }
        if let Some(rates) = rates {
            let tokens = [
                self.prompt_tokens,
                self.cached_tokens,
                self.completion_tokens,
            ];
            self.charge = rates.charge(tokens, class);
            self.itemise(tokens, &rates, class);
        }
        self
    }
}
