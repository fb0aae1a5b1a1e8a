//! Devices and models that are described rather than run, for `simulate`, `plan` and `audit`.

use anyhow::Result;
use brim_hub::Hub;
use brim_step::ModelShape;

/// Only `config.json` is read.
pub async fn shape(model: &str) -> Result<ModelShape> {
    brim_engine::read_dimensions(&Hub::from_environment()?.config_only(model).await?)
}
