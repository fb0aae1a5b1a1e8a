//! A file of candidate devices and their prices.

pub mod simulated;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use brim_meter::{PriceSource, Prices, Targets};
use brim_planner::{Candidate, Device, Loading, Spec};
use brim_step::{Ceilings, ModelShape};
use serde::{Deserialize, Serialize};

use crate::{Amount, Card, Config, Cost, Positive, Pue, YearlyRate, file, prices, settings};

/// A card's maker counts memory in binary units.
const GB: f64 = (1 << 30) as f64;

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct DevicesFile {
    pub owning: Owning,
    pub devices: Vec<Listed>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a [section]")]
pub struct Owning {
    lifetime_years: Option<Positive>,
    cost_of_capital: Option<YearlyRate>,
    ops_usd_per_year: Option<Amount>,
    usd_per_kwh: Option<Amount>,
    pue: Option<Pue>,
    host_watts: Option<Amount>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a [[devices]] section")]
pub struct Listed {
    pub name: Option<String>,
    pub gpu: Option<Card>,
    pub profile: Option<PathBuf>,
    tflops: Option<Positive>,
    gigabytes_per_second: Option<Positive>,
    memory_gb: Option<Positive>,
    watts: Option<Positive>,
    usd_per_hour: Option<Amount>,
    capital_usd: Option<Amount>,
}

impl file::Keys for DevicesFile {
    fn outline() -> Self {
        Self {
            devices: vec![Listed::default()],
            ..Self::default()
        }
    }
}

impl DevicesFile {
    pub fn read(path: &Path) -> Result<Self> {
        let mut read: Self = file::read(path)?;
        for profile in read
            .devices
            .iter_mut()
            .filter_map(|listed| listed.profile.as_mut())
        {
            *profile = path.with_file_name(&profile);
        }
        Ok(read)
    }

    /// Adds these cards at their example prices. If it then lists nothing, it gets every known card.
    pub fn with_cards(mut self, cards: &[Card]) -> Self {
        let listed = |card| Listed {
            gpu: Some(card),
            ..Listed::default()
        };
        self.devices.extend(cards.iter().copied().map(listed));
        if self.devices.is_empty() {
            self.devices.extend(brim_step::CARDS.map(Card).map(listed));
        }
        self
    }

    /// Today's device, if it was measured, and then each that is listed.
    pub fn candidates(
        &self,
        today: Today,
        model: (&str, ModelShape),
        targets: Targets,
    ) -> Result<Vec<Candidate>> {
        let Today {
            measured,
            name,
            replicas,
            config,
        } = today;
        let candidate = |name, device: Result<Device, String>, owned| {
            let usual = settings::batching(
                &Config::default(),
                device.as_ref().is_ok_and(Device::is_gpu),
            );
            Candidate {
                name,
                device,
                owned,
                in_use: None,
                settings: brim_batcher::Settings { targets, ..usual },
            }
        };
        let mut candidates = Vec::new();
        let mut today = measured.as_ref().map(|_| 0);
        let first_listed = usize::from(measured.is_some());
        candidates.extend(
            measured
                .map(|device| candidate(device.handshake.device.name.clone(), Ok(device), None)),
        );
        for (number, listed) in (1..).zip(&self.devices) {
            let (name, device, owned) = listed
                .resolve(&self.owning, model, Loading::default())
                .with_context(|| format!("[[devices]] number {number}"))?;
            candidates.push(candidate(name, device, owned));
        }
        if let Some(name) = name {
            let names = candidates
                .iter()
                .map(|candidate| &*candidate.name)
                .collect::<Vec<_>>()
                .join(", ");
            let named = candidates
                .iter()
                .position(|candidate| candidate.name.eq_ignore_ascii_case(name.trim()));
            today = Some(named.with_context(|| {
                format!("--today must be one of the candidates, {names}; not {name}")
            })?);
        }
        if let Some(index) = today {
            let (today, loading) = (&mut candidates[index], simulated::loading(config));
            today.in_use = Some(replicas);
            if let Some(listed) = index.checked_sub(first_listed) {
                today.device = self.devices[listed]
                    .resolve(&self.owning, model, loading)?
                    .1;
            }
            if let Ok(device) = &mut today.device {
                device.resize_pool(loading)?;
                device.prices = prices::over(config, device.prices)?;
                today.settings = brim_batcher::Settings {
                    targets,
                    ..settings::batching(config, device.is_gpu())
                };
            }
        }
        let today = today.and_then(|index| candidates[index].device.as_ref().ok());
        simulated::warn_of_plan(config, today);
        Ok(candidates)
    }
}

/// The hardware that serves the traffic now.
pub struct Today<'a> {
    pub measured: Option<Device>,
    /// Or the name of a candidate.
    pub name: Option<&'a str>,
    pub replicas: usize,
    /// For its precision, KV pool, batching and cost.
    pub config: &'a Config,
}

impl Listed {
    /// `None` for a profile.
    fn spec(&self) -> Result<Option<Spec>> {
        let figures = [
            self.tflops,
            self.gigabytes_per_second,
            self.memory_gb,
            self.watts,
        ];
        Ok(
            match (
                self.gpu,
                &self.profile,
                figures.map(|figure| figure.map(f64::from)),
            ) {
                (Some(Card(card)), None, [None, None, None, None]) => Some(card.into()),
                (None, Some(_), [None, None, None, _]) => None,
                (None, None, [Some(tflops), Some(bandwidth), Some(memory), Some(watts)]) => {
                    Some(Spec {
                        name: self.name.clone().context("it needs a name")?,
                        ceilings: Ceilings {
                            flops_per_second: tflops * 1e12,
                            bytes_per_second: bandwidth * 1e9,
                        },
                        memory_bytes: memory * GB,
                        watts,
                        example_usd_per_hour: self
                            .usd_per_hour
                            .context("it needs usd_per_hour")?
                            .into(),
                        example_capital_usd: None,
                    })
                }
                _ => bail!(
                    "give it one of: gpu; profile; or all of tflops, gigabytes_per_second, memory_gb and watts"
                ),
            },
        )
    }

    /// Its name, the device or why the model doesn't fit it, and its prices if it were owned.
    fn resolve(
        &self,
        owning: &Owning,
        (model, shape): (&str, ModelShape),
        loading: Loading,
    ) -> Result<(String, Result<Device, String>, Option<Prices>)> {
        let spec = self.spec()?;
        let (name, mut device) = match &spec {
            Some(spec) => (
                spec.name.clone(),
                Device::loaded(spec, model, shape, loading).map_err(|error| error.to_string()),
            ),
            None => {
                let device = Device::read(&self.profile.clone().unwrap_or_default())?;
                device.check_model(model, shape)?;
                (device.handshake.device.name.clone(), Ok(device))
            }
        };
        if let Ok(device) = &mut device {
            self.usd_per_hour
                .inspect(|&usd| device.set_price(usd.into()));
            device.nameplate_watts = self.watts.map(Into::into).or(device.nameplate_watts);
        }
        let capital = self
            .capital_usd
            .map(f64::from)
            .or(spec.and_then(|spec| spec.example_capital_usd));
        let owned = capital.map(|capital_usd| {
            let terms = Cost {
                lifetime_years: owning.lifetime_years,
                cost_of_capital: owning.cost_of_capital,
                ops_usd_per_year: owning.ops_usd_per_year,
                usd_per_kwh: owning.usd_per_kwh,
                pue: owning.pue,
                host_watts: owning.host_watts,
                ..Cost::default()
            };
            let source = self
                .capital_usd
                .map_or(PriceSource::Example, |_| PriceSource::Configured);
            Prices {
                source,
                ..prices::owned(capital_usd, &terms)
            }
        });
        Ok((self.name.clone().unwrap_or(name), device, owned))
    }
}
