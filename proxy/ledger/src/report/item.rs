//! What one row of a bill is for: a line's device time, or one kind of its tokens.

use super::{Kind, Line};
use crate::sums::Sums;

/// A smaller share of a charge, or a smaller amount, is what rounding leaves.
const ROUNDING: f64 = 1e-9;
const LEAST_USD: f64 = 1e-12;

pub struct Item {
    pub description: String,
    /// If not, it is an adjustment, which has no quantity.
    pub is_usage: bool,
    /// Each with its unit.
    pub consumed: (f64, &'static str),
    pub priced: (f64, &'static str),
    pub usd: f64,
    pub sku: Option<Sku>,
}

/// An entry of the price list.
pub struct Sku {
    pub id: String,
    pub meter: &'static str,
    pub price_id: String,
    pub unit_price: f64,
}

impl Item {
    pub(super) fn of_time(line: &Line) -> Self {
        let seconds = line.sums.device_seconds;
        Self {
            description: format!("Device time: {}", line.kind.name().replace('_', " ")),
            // Time that a period's edge or a counter moves may be negative, which usage never is.
            is_usage: !matches!(
                line.kind,
                Kind::InFlight | Kind::EnergyCorrection | Kind::InvoiceDifference
            ),
            consumed: (seconds, "Seconds"),
            priced: (seconds / 3600.0, "Hours"),
            usd: line.usd(),
            sku: None,
        }
    }

    pub fn has_tokens(sums: &Sums) -> bool {
        let charged =
            sums.charged_uncached_tokens + sums.charged_cached_tokens + sums.charged_output_tokens;
        charged > 0.0 || sums.charge > LEAST_USD
    }

    /// One for each kind of token that was charged for. They sum to the charge.
    pub fn of_tokens(sums: &Sums, [model, class]: [&str; 2]) -> Vec<Self> {
        let kinds = [
            (
                "uncached",
                "Uncached prompt tokens",
                sums.charged_uncached_tokens,
                sums.uncached_charge,
            ),
            (
                "cached",
                "Cached prompt tokens",
                sums.charged_cached_tokens,
                sums.cached_charge,
            ),
            (
                "output",
                "Output tokens",
                sums.charged_output_tokens,
                sums.output_charge,
            ),
        ];
        // Totals from before format 4 have only the whole.
        let (tokens, usd) = kinds.iter().fold(
            (sums.prompt_tokens + sums.completion_tokens, sums.charge),
            |(tokens, usd), kind| (tokens - kind.2, usd - kind.3),
        );
        let rest = ("all", "Prompt and output tokens", tokens.max(0.0), usd);
        let item = |(kind, meter, tokens, usd): (&str, &'static str, f64, f64)| {
            let (id, unit_price) = ([model, class, kind].join(":"), unit_price(usd, tokens));
            Self {
                description: [meter, " of ", model, ", ", class, " class"].concat(),
                is_usage: tokens > 0.0,
                consumed: (tokens, "Tokens"),
                priced: (tokens / 1e6, "1000000 Tokens"),
                usd,
                sku: Some(Sku {
                    price_id: format!("{id}:{unit_price}"),
                    id,
                    meter,
                    unit_price,
                }),
            }
        };
        (kinds.into_iter().filter(|kind| kind.2 > 0.0))
            .chain((usd > LEAST_USD.max(ROUNDING * sums.charge)).then_some(rest))
            .map(item)
            .collect()
    }
}

/// For a million tokens, to ten digits, so that a sum's rounding errors don't show.
fn unit_price(usd: f64, tokens: f64) -> f64 {
    let price = 1e6 * usd / tokens;
    if !price.is_normal() {
        return 0.0;
    }
    let scale = 10f64.powi(9 - price.log10().floor() as i32);
    (price * scale).round() / scale
}
