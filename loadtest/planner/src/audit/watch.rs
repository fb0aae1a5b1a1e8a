//! Adds up another server's metrics from one reading to the next.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brim_scrape::dialect::{Dialect, OLD_CACHE_HITS, Quantity, Readings, Series};

/// Far above a page with many engines and histograms.
const MAX_PAGE_BYTES: usize = 32 << 20;
/// A server that is busy with a long prompt may answer slowly.
const TIME_OUT: Duration = Duration::from_secs(10);
/// With more of the pool in use, a request that waits is taken to wait for blocks.
const FULL_POOL: f64 = 0.9;
/// llama.cpp prints six significant digits.
const EXACT_IN_LLAMA_CPP: f64 = 1e6;

/// What was seen.
#[derive(Clone, Debug, Default)]
pub struct Counted {
    pub server: &'static str,
    pub seconds: f64,
    /// Data-parallel engines, each with batches of its own. There is at least one.
    pub engines: usize,
    /// In which a request was running, summed over the engines.
    pub busy_seconds: f64,
    /// Summed over time.
    pub running_seconds: f64,
    pub waiting_seconds: f64,
    /// The part of that while the KV pool was full.
    pub waiting_for_kv_seconds: f64,
    /// Those that were computed.
    pub prompt_tokens: f64,
    pub cached_tokens: f64,
    pub output_tokens: f64,
    pub requests: f64,
    pub restarts: usize,
    pub warnings: Vec<String>,
}

impl Counted {
    pub fn engine_seconds(&self) -> f64 {
        self.seconds * self.engines as f64
    }
}

pub struct Watch {
    url: reqwest::Url,
    api_key: Option<String>,
    client: reqwest::Client,
    engines: BTreeSet<String>,
    /// Whether a page had cache hits, but not their unit.
    lacks_unit: bool,
    /// Whether an engine took steps while its gauge showed no request.
    gauge_read_low: bool,
    dialect: Option<&'static Dialect>,
    last: Option<Reading>,
    sums: HashMap<Quantity, f64>,
    /// Readings between which an answer ended.
    moves: f64,
    counted: Counted,
}

struct Reading {
    at: Duration,
    values: Readings,
    /// When the server started, in its own words.
    started: Option<String>,
}

impl Reading {
    fn series(&self, quantity: Quantity) -> impl Iterator<Item = f64> {
        self.values
            .get(&quantity)
            .into_iter()
            .flat_map(|series| series.values().copied())
    }

    fn of_engine(&self, quantity: Quantity, engine: &str) -> f64 {
        let all = self.values.get(&quantity).into_iter().flatten();
        let own = all.filter(|(series, _)| series.engine == engine);
        own.map(|(_, value)| value).sum()
    }
}

impl Watch {
    /// `url` is the server's, its API's or its metrics page's.
    pub fn new(url: &str, api_key: Option<String>) -> Result<Self> {
        let scheme = if url.contains("://") { "" } else { "http://" };
        let mut url = reqwest::Url::parse(&format!("{scheme}{}", url.trim()))
            .with_context(|| format!("{url} is not a URL"))?;
        let root = url
            .path()
            .trim_end_matches('/')
            .trim_end_matches("/metrics")
            .trim_end_matches("/v1");
        url.set_path(&format!("{root}/metrics"));
        Ok(Self {
            url,
            api_key,
            client: reqwest::Client::builder().timeout(TIME_OUT).build()?,
            engines: BTreeSet::new(),
            lacks_unit: false,
            gauge_read_low: false,
            dialect: None,
            last: None,
            sums: HashMap::new(),
            moves: 0.0,
            counted: Counted::default(),
        })
    }

    pub fn is_on_this_machine(&self) -> bool {
        let host = self
            .url
            .host_str()
            .unwrap_or_default()
            .trim_matches(['[', ']']);
        host == "localhost"
            || host
                .parse::<std::net::IpAddr>()
                .is_ok_and(|address| address.is_loopback())
    }

    /// Gives the page, and the server's start time if a header has it.
    pub async fn fetch(&self) -> Result<(String, Option<String>)> {
        let fetch = async {
            let request = self
                .api_key
                .iter()
                .fold(self.client.get(self.url.clone()), |request, key| {
                    request.bearer_auth(key)
                });
            let mut response = request.send().await.map_err(reqwest::Error::without_url)?;
            let advice = "llama.cpp needs --metrics, SGLang --enable-metrics, and a server with keys --api-key";
            ensure!(
                response.status().is_success(),
                "it answered {}; {advice}",
                response.status()
            );
            let started = response
                .headers()
                .get("process-start-time-unix")
                .and_then(|time| Some(time.to_str().ok()?.into()));
            let mut page = Vec::new();
            while let Some(chunk) = response.chunk().await? {
                page.extend(chunk);
                ensure!(
                    page.len() <= MAX_PAGE_BYTES,
                    "the page is over the limit of {} MiB",
                    MAX_PAGE_BYTES >> 20
                );
            }
            Ok((String::from_utf8_lossy(&page).into(), started))
        };
        fetch.await.with_context(|| {
            format!(
                "can't read {}{}",
                self.url.origin().ascii_serialization(),
                self.url.path()
            )
        })
    }

    /// Fails now for a server that could never be audited.
    pub async fn check(&mut self) -> Result<()> {
        let page = self.fetch().await?;
        self.read(Duration::ZERO, page).map(drop)
    }

    /// Takes a page that was read `at` some time from the start.
    pub fn take(&mut self, at: Duration, page: (String, Option<String>)) -> Result<()> {
        let mut now = self.read(at, page)?;
        for (&quantity, series) in &now.values {
            self.sums.entry(quantity).or_default();
            if matches!(quantity, Quantity::Running | Quantity::Progress) {
                (self.engines).extend(series.keys().map(|series| series.engine.clone()));
            }
        }
        if let Some(before) = self.last.take() {
            self.add(before, &mut now);
        }
        self.last = Some(now);
        Ok(())
    }

    fn read(&mut self, at: Duration, (page, started): (String, Option<String>)) -> Result<Reading> {
        let mut samples = Vec::from_iter(brim_scrape::samples(&page));
        samples.retain(|sample| sample.value.is_finite() && sample.value >= 0.0);
        ensure!(
            !samples
                .iter()
                .any(|sample| sample.name.starts_with("brim_")),
            "the server is brim, which measures what an audit would estimate; run brim report on its ledger"
        );
        let is_first = self.dialect.is_none();
        let dialect = self.dialect.or_else(|| Dialect::of(&samples));
        let dialect = *self.dialect.insert(dialect.context(
            "the page has no metric of vLLM, SGLang or llama.cpp; for brim itself, run brim report",
        )?);
        let process_start = samples
            .iter()
            .find(|sample| sample.name == "process_start_time_seconds");
        let started = started.or(process_start.map(|time| format!("{:.0}", time.value)));
        let values = dialect.read(&page, &samples);
        let has = |quantity| values.contains_key(&quantity);
        // brim's API port has a few gauges under vLLM's names, for routers.
        ensure!(
            !is_first
                || dialect.omits_zeros
                || !has(Quantity::Running)
                || has(Quantity::PromptTokens),
            "{} gave no {}:prompt_tokens_total, which an audit needs; if the server is brim, run brim report on its ledger",
            dialect.server,
            dialect.prefix
        );
        self.lacks_unit |=
            !has(Quantity::CachedTokens) && !dialect.named(OLD_CACHE_HITS, &samples).is_empty();
        Ok(Reading {
            at,
            values,
            started,
        })
    }

    fn add(&mut self, mut before: Reading, now: &mut Reading) {
        let seconds = (now.at - before.at).as_secs_f64();
        let (mut busy, mut running, mut waiting) = (0.0, 0.0, 0.0);
        for engine in &self.engines {
            let ends =
                |quantity| [&before, &*now].map(|reading| reading.of_engine(quantity, engine));
            let mean = |[from, to]: [f64; 2]| seconds * from.midpoint(to);
            // SGLang's gauge leaves out the requests that a step starts, and is then seldom set again.
            let [from, to] = ends(Quantity::Progress);
            let least = f64::from(to > from);
            let gauge = ends(Quantity::Running);
            self.gauge_read_low |= to > from && gauge == [0.0; 2];
            busy += mean(gauge.map(|count| count.max(least).min(1.0).ceil()));
            running += mean(gauge.map(|count| count.max(least)));
            waiting += mean(ends(Quantity::Waiting));
        }

        let was = |quantity: &Quantity, labels: &Series| {
            before.values.get(quantity)?.get(labels).copied()
        };
        let counters = || {
            now.values
                .iter()
                .filter(|(quantity, _)| quantity.is_counter())
        };
        let fell = counters().any(|(quantity, series)| {
            series
                .iter()
                .any(|(labels, &value)| was(quantity, labels) > Some(value))
        });
        let is_new = before
            .started
            .as_ref()
            .zip(now.started.as_ref())
            .is_some_and(|(before, now)| before != now);
        let mut was_preempted = false;
        for (&quantity, series) in counters() {
            let rise = |(labels, &value): (&Series, &f64)| {
                value
                    - was(&quantity, labels)
                        .filter(|&was| was <= value && !is_new)
                        .unwrap_or(0.0)
            };
            let rise: f64 = series.iter().map(rise).sum();
            *self.sums.entry(quantity).or_default() += rise;
            self.moves += f64::from(quantity == Quantity::OutputTokens && rise > 0.0);
            was_preempted |= quantity == Quantity::Preemptions && rise > 0.0;
        }
        let is_full = was_preempted || now.series(Quantity::KvUsage).any(|usage| usage > FULL_POOL);
        let counted = &mut self.counted;
        counted.restarts += usize::from(fell || is_new);
        counted.seconds += seconds;
        // A server that was down did no work.
        if !fell && !is_new {
            counted.busy_seconds += busy;
            counted.running_seconds += running;
            counted.waiting_seconds += waiting;
            counted.waiting_for_kv_seconds += if is_full { waiting } else { 0.0 };
        }

        // A counter that one page lacks must not count from zero when it is back.
        for (quantity, series) in before
            .values
            .drain()
            .filter(|(quantity, _)| quantity.is_counter() && !fell && !is_new)
        {
            let kept = now.values.entry(quantity).or_default();
            series
                .into_iter()
                .for_each(|(labels, value)| _ = kept.entry(labels).or_insert(value));
        }
    }

    pub fn finish(self) -> Result<Counted> {
        let (dialect, last) = self
            .dialect
            .zip(self.last)
            .filter(|_| self.counted.seconds > 0.0)
            .context("the server answered only once")?;
        let mut counted = Counted {
            server: dialect.server,
            engines: self.engines.len().max(1),
            ..self.counted
        };
        for (quantity, names) in dialect
            .names
            .iter()
            .filter(|(quantity, _)| !self.sums.contains_key(quantity))
        {
            let missing = match quantity {
                Quantity::Preemptions if dialect.omits_zeros => continue,
                Quantity::CachedTokens if self.lacks_unit => {
                    format!("vllm:{OLD_CACHE_HITS} may count blocks, and their size is not known")
                }
                _ => format!("{} gave no {}:{}", dialect.server, dialect.prefix, names[0]),
            };
            let so = without(*quantity).with_context(|| {
                format!("{missing}, which an audit needs; it may appear after the first request")
            })?;
            counted.warnings.push(format!("{missing}, so {so}"));
        }
        let sum = |quantity| self.sums.get(&quantity).copied();
        counted.cached_tokens = sum(Quantity::CachedTokens).unwrap_or(0.0);
        counted.output_tokens = sum(Quantity::OutputTokens).unwrap_or(0.0);
        counted.prompt_tokens = sum(Quantity::PromptTokens).unwrap_or(0.0);
        if dialect.prompts_include_cached {
            counted.prompt_tokens = (counted.prompt_tokens - counted.cached_tokens).max(0.0);
        }
        // Both are lower bounds.
        let tokens = counted.prompt_tokens + counted.cached_tokens + counted.output_tokens;
        let by_length = last
            .series(Quantity::Longest)
            .find_map(|longest| brim_meter::ratio(tokens, longest + 1.0).filter(|_| longest > 0.0));
        counted.requests = sum(Quantity::Requests)
            .unwrap_or(self.moves.max(by_length.unwrap_or(0.0)))
            .max(f64::from(tokens > 0.0));

        let batch = brim_meter::ratio(counted.running_seconds, counted.busy_seconds).unwrap_or(0.0);
        ensure!(
            tokens > 0.0 || batch == 0.0,
            "requests were running, but {} counts tokens only when one ends; watch for longer",
            dialect.server
        );
        if self.gauge_read_low {
            let caveat = "it took steps while its gauge showed no running request, so the mean batch may read low";
            counted.warnings.push(caveat.into());
        }
        let mean_running = batch.max(counted.running_seconds / counted.seconds);
        if counted.requests < mean_running {
            counted.requests = mean_running;
            counted
                .warnings
                .push("few requests ended, so their lengths are guessed; watch for longer".into());
        }
        if counted.restarts > 0 {
            counted.warnings.push("the server restarted; what it did between its last reading and that is not counted".into());
        }
        if dialect.prefix == "llamacpp"
            && last
                .values
                .values()
                .flat_map(HashMap::values)
                .any(|&value| value >= EXACT_IN_LLAMA_CPP)
        {
            counted.warnings.push(
                "llama.cpp rounds its counters to six digits, so the counts are not exact".into(),
            );
        }
        Ok(counted)
    }
}

/// What follows if a quantity's metric is missing. `None` if no audit can be made.
fn without(quantity: Quantity) -> Option<&'static str> {
    use Quantity::*;
    match quantity {
        PromptTokens | OutputTokens | Running => None,
        Waiting => Some("no request is taken to have waited"),
        CachedTokens => Some("no token is taken to have come from the cache"),
        Requests | Longest => Some("lengths are guessed from how often the counters moved"),
        Progress => Some("busy time comes from a gauge that reads low"),
        KvUsage | Preemptions => Some("a full KV pool may be taken for a batch limit"),
    }
}
