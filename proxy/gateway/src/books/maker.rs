//! Short ways to declare a metric.

use prometheus::core::Collector;
use prometheus::{
    Counter, CounterVec, Gauge, GaugeVec, Histogram, HistogramOpts, Opts, Registry, Result,
    exponential_buckets,
};

/// Makes metrics and registers them.
pub struct Maker(pub Registry);

impl Maker {
    pub fn add<C: Collector + Clone + 'static>(&self, collector: Result<C>) -> Result<C> {
        let collector = collector?;
        self.0.register(Box::new(collector.clone()))?;
        Ok(collector)
    }

    pub fn gauge(&self, name: &str, help: &str) -> Result<Gauge> {
        self.add(Gauge::new(name, help))
    }

    pub fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
        self.add(GaugeVec::new(Opts::new(name, help), labels))
    }

    pub fn histogram(
        &self,
        name: &str,
        help: &str,
        first_bound: f64,
        count: usize,
    ) -> Result<Histogram> {
        self.histogram_of(name, help, exponential_buckets(first_bound, 2.0, count)?)
    }

    pub fn histogram_of(&self, name: &str, help: &str, bounds: Vec<f64>) -> Result<Histogram> {
        self.add(Histogram::with_opts(
            HistogramOpts::new(name, help).buckets(bounds),
        ))
    }

    /// A counter for each value of one label, all present from the start.
    pub fn counters<const N: usize>(
        &self,
        opts: Opts,
        label: &str,
        values: [&str; N],
    ) -> Result<[Counter; N]> {
        let family = self.add(CounterVec::new(opts, &[label]))?;
        Ok(values.map(|value| family.with_label_values(&[value])))
    }

    pub fn constant(&self, opts: Opts, value: f64) -> Result<()> {
        self.add(Gauge::with_opts(opts))?.set(value);
        Ok(())
    }
}
