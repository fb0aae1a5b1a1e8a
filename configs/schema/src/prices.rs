//! From `[cost]` and `[rates]` to prices.

use anyhow::{Result, bail, ensure};
use brim_meter::{Ownership, PriceSource, Prices, Rates};
use brim_step::DeviceKind;

use crate::{Config, Cost};

const LIFETIME_YEARS: f64 = 4.0;

pub fn or<T: Into<f64>>(given: Option<T>, default: f64) -> f64 {
    given.map_or(default, Into::into)
}

/// The config's figures, with an example for each that it leaves out.
pub fn prices(config: &Config, device: &DeviceKind) -> Result<Prices> {
    let [usd_per_hour, idle_watts, busy_watts] = match device {
        DeviceKind::Cpu { threads } => [0.05, 3.0, 10.0].map(|each| each * *threads as f64),
        DeviceKind::Gpu { .. } => [2.5, 100.0, 500.0],
    };
    over(
        config,
        Prices::rented(usd_per_hour, PriceSource::Example, [idle_watts, busy_watts]),
    )
}

/// The config's figures, with `base`'s for those that it leaves out.
pub fn over(config: &Config, base: Prices) -> Result<Prices> {
    let cost = &config.cost;
    let (idle_watts, busy_watts) = (
        or(cost.idle_watts, base.idle_watts),
        or(cost.busy_watts, base.busy_watts),
    );
    Ok(Prices {
        idle_watts,
        busy_watts,
        rates: rates(config)?,
        ..configured(cost)?.unwrap_or(base)
    })
}

/// With no watts and no rates.
pub fn configured(cost: &Cost) -> Result<Option<Prices>> {
    let owned_keys = [
        ("capital_usd", cost.capital_usd.is_some()),
        ("lifetime_years", cost.lifetime_years.is_some()),
        ("cost_of_capital", cost.cost_of_capital.is_some()),
        ("ops_usd_per_year", cost.ops_usd_per_year.is_some()),
        ("usd_per_kwh", cost.usd_per_kwh.is_some()),
        ("pue", cost.pue.is_some()),
        ("host_watts", cost.host_watts.is_some()),
    ];
    Ok(
        match (
            cost.usd_per_hour,
            owned_keys.iter().find(|(_, is_set)| *is_set),
            cost.capital_usd,
        ) {
            (None, None, _) => None,
            (Some(rent), None, _) => Some(Prices::rented(
                rent.into(),
                PriceSource::Configured,
                [0.0; 2],
            )),
            (Some(_), Some((key, _)), _) => {
                bail!(
                    "cost.usd_per_hour is a rent that includes energy, and cost.{key} is for a device that you own; keep one kind"
                )
            }
            (None, Some((key, _)), None) => bail!(
                "cost.{key} is for a device that you own, so set cost.capital_usd too; 0 if it is paid off"
            ),
            (None, Some(_), Some(capital)) => {
                let owned = Ownership {
                    capital_usd: capital.into(),
                    lifetime_years: or(cost.lifetime_years, LIFETIME_YEARS),
                    cost_of_capital: or(cost.cost_of_capital, 0.0),
                    ops_usd_per_year: or(cost.ops_usd_per_year, 0.0),
                    usd_per_kwh: or(cost.usd_per_kwh, 0.0),
                    pue: or(cost.pue, 1.0),
                    host_watts: or(cost.host_watts, 0.0),
                };
                Some(Prices::owned(owned, [0.0; 2]))
            }
        },
    )
}

pub fn rates(Config { rates, .. }: &Config) -> Result<Option<Rates>> {
    let is_listed = rates.prompt.or(rates.cached).or(rates.output).is_some();
    ensure!(
        is_listed
            || rates
                .priority_multiplier
                .or(rates.flex_multiplier)
                .is_none(),
        "[rates] has a multiplier but no rate; set rates.prompt and rates.output"
    );
    Ok(is_listed.then(|| Rates {
        prompt: or(rates.prompt, 0.0),
        cached: or(rates.cached.or(rates.prompt), 0.0),
        output: or(rates.output, 0.0),
        priority: or(rates.priority_multiplier, 1.0),
        flex: or(rates.flex_multiplier, 1.0),
    }))
}
