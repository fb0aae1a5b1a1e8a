//! A plan for people to read.

use brim_display::{Bar, Bars, Page, Table, number, percent, usd};

use super::sizing::{Miss, Sizing};
use super::{Candidate, Plan, mark};
use crate::device::Device;

const FOOTER: &str = "* An example price; give yours with --devices. All figures are simulated: from a measured profile, or \
    from a roofline model of a device that was never run, fitted to published results of the engine that --engine names. Prompt tokens include cached ones. The sustained rate is requests a second on one \
    replica. TP4 is a tensor-parallel group of four cards, for an engine that can split a model. Replicas carry the peak hour at \
    the sustained rate, with one to spare. Brackets give the range: 10% either way for a measured profile, and otherwise 25%. Power is \
    modelled, for the devices alone. Owning is cheaper than renting if a device is needed for more than that share of all hours, on the terms under [owning] in \
    --devices; with none, as in a server's [cost], owning costs only the capital over 4 years, and no interest, operations or energy.";

impl Plan {
    pub fn page(&self) -> Page {
        let (traffic, targets) = (&self.traffic, self.traffic.targets());
        let bars = |title: &str, value: fn(&Sizing) -> f64, show: fn(f64) -> String| {
            let bar = |(candidate, device, sizing): (&Candidate, &Device, &Sizing)| {
                let label = format!(
                    "{} × {} ({})",
                    sizing.replicas,
                    candidate.name,
                    device.basis()
                );
                Bar::new(
                    label,
                    Some(value(sizing)),
                    |value| {
                        format!(
                            "{}{}",
                            show(value),
                            if title.contains('$') {
                                mark(device.prices.source)
                            } else {
                                ""
                            }
                        )
                    },
                    device.is_measured().into(),
                )
            };
            Bars::new(title, 0.0, self.sized().map(bar))
        };
        let problems = self.options.iter().filter_map(|(candidate, sizing)| {
            Some(format!("{}: {}", candidate.name, sizing.as_ref().err()?))
        });
        let near_limit = self
            .sized()
            .filter(|each| each.2.targets_are_near_its_limit);
        let near_limit = near_limit.map(|(candidate, ..)| {
            format!(
                "{}: the targets are near its limit, so if it is slower than modelled, it carries less than its range",
                candidate.name
            )
        });
        Page {
            title: format!("A capacity plan for {}", self.model),
            verdict: self.verdict(),
            setting: vec![
                traffic.describe(),
                format!(
                    "{}, with 90% of requests within a TTFT of {:?} and a TPOT of {:?}.",
                    self.model, targets.ttft, targets.tpot
                ),
            ],
            warnings: problems.chain(near_limit).collect(),
            panels: [
                bars("The fleet, $ an hour", |s| s.usd_per_hour, usd),
                bars("Mean kW (modelled)", |s| s.mean_kw, number),
            ]
            .into_iter()
            .chain(self.misses().into_iter().flatten())
            .collect(),
            tables: self.tables(),
            footer: FOOTER.into(),
            ..Page::default()
        }
    }

    /// A miss's TTFT and TPOT, each over its target.
    fn over_targets(&self, miss: &Miss) -> [Option<f64>; 2] {
        let targets = self.traffic.targets();
        [(miss.ttft_ms, targets.ttft), (miss.tpot_ms, targets.tpot)]
            .map(|(ms, target)| Some(ms? / 1e3 / target.as_secs_f64()))
    }

    /// If no device meets the targets.
    fn misses(&self) -> Option<[Bars; 2]> {
        let panel = |(index, name): (usize, &str)| {
            let bars = self.missed().map(|(candidate, miss)| {
                let times = self.over_targets(miss)[index];
                let colour = if times > Some(1.0) { 1 } else { 2 };
                Bar::new(
                    &candidate.name,
                    times,
                    |times| format!("{times:.2}×"),
                    colour,
                )
            });
            Bars::new(format!("{name} over its target (simulated)"), 1.0, bars)
                .noted("The 90th percentile, with hardly any load. Up to 1× meets the target.")
        };
        (self.cheapest().is_none()).then(|| [(0, "TTFT"), (1, "TPOT")].map(panel))
    }

    fn nearest_miss(&self) -> Option<String> {
        let worst = |miss| {
            self.over_targets(miss)
                .into_iter()
                .map(|times| times.unwrap_or(0.0))
                .fold(0.0, f64::max)
        };
        let (candidate, miss) = (self.missed().filter(|(_, miss)| miss.ttft_ms.is_some()))
            .min_by(|a, b| worst(a.1).total_cmp(&worst(b.1)))?;
        let tpot = (miss.tpot_ms).map(|ms| format!(" and a TPOT of {} ms", number(ms)));
        Some(format!(
            " {} comes nearest, with a TTFT of {} ms{} under hardly any load (simulated).",
            candidate.name,
            number(miss.ttft_ms?),
            tpot.unwrap_or_default()
        ))
    }

    fn verdict(&self) -> String {
        let today = match self.today() {
            Some((candidate, replicas, growth)) => {
                let fleet = format!(
                    "Today's {replicas} × {} ({})",
                    candidate.name,
                    candidate.device.as_ref().map_or("too small", Device::basis)
                );
                match growth {
                    1.0.. => format!(
                        "{fleet} can absorb {:.0}% more traffic at the peak hour, with none to spare.",
                        100.0 * (growth - 1.0)
                    ),
                    _ => format!(
                        "{fleet} can carry only {} of the peak hour within the targets.",
                        percent(growth)
                    ),
                }
            }
            None => {
                "Today's hardware is not known; name it with --today, --profile or --ledger.".into()
            }
        };
        let rivals = Vec::from_iter(self.rivals().iter().map(|candidate| &*candidate.name));
        let overlap = match rivals.is_empty() {
            true => String::new(),
            false => format!(
                " Its range overlaps that of {}, so measure them before you choose.",
                rivals.join(", ")
            ),
        };
        match self.cheapest() {
            Some((candidate, device, sizing)) => format!(
                "{today} The cheapest fleet with a spare is {} × {}, at {} an hour ({}, {} price).{overlap}",
                sizing.replicas,
                candidate.name,
                usd(sizing.usd_per_hour),
                device.basis(),
                device.prices.source.name()
            ),
            None => format!(
                "No device here meets the targets.{} {today}",
                self.nearest_miss().unwrap_or_default()
            ),
        }
    }

    fn tables(&self) -> Vec<Table> {
        let fleet = self.options.iter().map(|(candidate, sizing)| {
            let device = candidate.device.as_ref().ok();
            let mut row = vec![
                candidate.name.clone(),
                device.map_or("", Device::basis).into(),
                if device.is_some() { "yes" } else { "no" }.into(),
            ];
            row.extend(sizing.iter().flat_map(|s| {
                let kw = [Some(s.mean_kw), Some(s.peak_kw), s.nameplate_kw]
                    .map(|kw| kw.map_or("not known".into(), number));
                [
                    with_range(s.sustained_rate, s.range.sustained_rate, number),
                    with_range(s.replicas, s.range.replicas, |count| count.to_string()),
                ]
                .into_iter()
                .chain(kw)
            }));
            row.resize(8, String::new());
            row
        });
        let money = self.sized().map(|(candidate, device, s)| {
            let priced = |value| format!("{}{}", usd(value), mark(device.prices.source));
            let own = s.own_above_utilisation.zip(candidate.owned).map_or(
                "not known".into(),
                |(share, owned)| {
                    let example = mark(owned.source).max(mark(device.prices.source));
                    format!(
                        "{}{example}",
                        if share > 1.0 {
                            "never".into()
                        } else {
                            percent(share)
                        }
                    )
                },
            );
            let (now, best) = (s.usd_per_million_tokens, s.usd_per_million_tokens_if_full);
            [
                candidate.name.clone(),
                with_range(s.usd_per_hour, s.range.usd_per_hour, priced),
                priced(now.prompt),
                priced(now.output),
                priced(best.prompt),
                priced(best.output),
                own,
            ]
        });
        let missed = self.missed().map(|(candidate, miss)| {
            let [ttft, tpot] =
                [miss.ttft_ms, miss.tpot_ms].map(|ms| ms.map_or("none".into(), number));
            [
                candidate.name.clone(),
                number(miss.rate),
                percent(miss.attainment),
                ttft,
                tpot,
            ]
        });
        vec![
            Table::new(
                "The fleet",
                3,
                &[
                    "Device",
                    "From a",
                    "Fits",
                    "Sustained",
                    "Replicas",
                    "Mean kW",
                    "Peak kW",
                    "Nameplate kW",
                ],
            )
            .with(fleet),
            Table::new(
                "Its cost, and that of a million tokens",
                1,
                &[
                    "Device",
                    "An hour",
                    "Prompt",
                    "Output",
                    "Prompt if full",
                    "Output if full",
                    "Own above",
                ],
            )
            .with(money),
            Table::new(
                "How near the others came",
                1,
                &[
                    "Device",
                    "Requests/s",
                    "On target",
                    "TTFT p90 ms",
                    "TPOT p90 ms",
                ],
            )
            .with(missed),
        ]
    }
}

fn with_range<T: PartialEq>(value: T, [least, most]: [T; 2], show: impl Fn(T) -> String) -> String {
    match least == most {
        true => show(value),
        false => format!("{} ({} to {})", show(value), show(least), show(most)),
    }
}
