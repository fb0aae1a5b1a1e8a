//! The defaults for sampling in `general.sampling.*`, under the names that `generation_config.json`
//! gives them. Their ranges are the caller's to check.

use anyhow::Result;

use crate::header::Header;
use crate::value::Value;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SamplingDefaults {
    pub temperature: Option<f64>,
    pub top_k: Option<i64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
}

impl SamplingDefaults {
    pub fn of(header: &Header) -> Result<Self> {
        // By way of its digits, so that 0.6 as an f32 is 0.6 again.
        let decimal = |value: &Value| value.as_f32()?.to_string().parse::<f64>().ok();
        let integer = |value: &Value| match *value {
            Value::Signed(number) => Some(number),
            Value::Unsigned(number) => number.try_into().ok(),
            _ => None,
        };
        Ok(Self {
            temperature: header.get("general.sampling.temp", decimal)?,
            top_k: header.get("general.sampling.top_k", integer)?,
            top_p: header.get("general.sampling.top_p", decimal)?,
            min_p: header.get("general.sampling.min_p", decimal)?,
            repetition_penalty: header.get("general.sampling.penalty_repeat", decimal)?,
        })
    }
}
