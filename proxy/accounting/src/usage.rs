//! The part of a bill that the client is shown.

use brim_backend::{Receipt, Usage, Waste};
use brim_meter::Bill;

pub fn usage(bill: &Bill) -> Usage {
    let (receipt, waste) = (&bill.receipt, &bill.receipt.wasted_flops_by_cause);
    Usage {
        prompt_tokens: bill.tokens.prompt,
        cached_tokens: bill.tokens.cached,
        completion_tokens: bill.tokens.output,
        cost: bill.cost,
        receipt: Receipt {
            useful_flops: receipt.useful_flops,
            wasted_flops: receipt.wasted_flops,
            wasted_flops_by_cause: Waste {
                padding: waste.padding,
                recomputed: waste.recomputed,
                rejected: waste.rejected,
                undelivered: waste.undelivered,
            },
            saved_flops: receipt.saved_flops,
            device_seconds: receipt.device_seconds,
            joules: receipt.joules,
            energy_source: receipt.energy_source.name(),
            serial_cost: receipt.serial_cost,
            full_batch_cost: receipt.full_batch_cost,
            saved_cost: receipt.saved_cost,
            charge: receipt.charge,
            price_source: receipt.price_source.name(),
            queue_ms: receipt.queue_ms,
            ttft_ms: receipt.ttft_ms,
            tpot_ms: receipt.tpot_ms,
            longest_gap_ms: receipt.longest_gap_ms,
            targets_met: receipt.targets_met,
            recorded: receipt.recorded,
        },
    }
}
