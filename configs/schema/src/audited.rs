//! The device of a server that is audited.

use std::path::Path;

use anyhow::Result;
use brim_planner::{Device, Spec};
use brim_step::{Ceilings, DeviceKind, ModelShape, RatedCard};

use crate::{Config, prices, settings};

/// Where the device's peaks come from.
pub enum Peaks<'a> {
    Profile(&'a Path),
    Given(Ceilings),
    Rated(RatedCard),
    /// Measured now, on this machine's CPU.
    Local,
}

/// `count` such devices together, at the config's prices for one.
pub fn device(
    peaks: Peaks,
    count: f64,
    (model, shape): (&str, ModelShape),
    config: &Config,
) -> Result<Device> {
    let running = |spec: Spec| Device::running(spec.times(count), model, shape);
    let of_ceilings = |name: String, ceilings, kind: DeviceKind| {
        let mut device = running(Spec::of_ceilings(name, ceilings))?;
        device.prices = prices::prices(&Config::default(), &kind)?;
        device.handshake.device.kind = kind;
        anyhow::Ok(device)
    };
    let mut device = match peaks {
        Peaks::Profile(path) => {
            let device = Device::read(path)?;
            device.check_model(model, shape)?;
            device
        }
        Peaks::Given(ceilings) => {
            let uuid = String::new();
            of_ceilings("the given peaks".into(), ceilings, DeviceKind::Gpu { uuid })?
        }
        Peaks::Rated(card) => running(card.into())?,
        Peaks::Local => {
            tracing::info!(
                "measuring this machine's CPU; a server that is busy on it makes the peaks read low"
            );
            let found = brim_engine::check(settings::target(config), None)?.device;
            of_ceilings(found.name, found.measured, found.kind)?
        }
    };
    device.prices = prices::over(config, device.prices)?;
    Ok(device)
}
