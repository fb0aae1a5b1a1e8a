//! A check's findings, as JSON and as a table.

use brim_step::{Ceilings, Execution};
use comfy_table::{ContentArrangement, Table, presets};
use serde_json::{Value, json};

use super::Check;

impl Check {
    pub fn json(&self) -> Value {
        let Self {
            device,
            kernels,
            counters,
        } = self;
        let ceilings = |c: Ceilings| json!({"flops_per_second": c.flops_per_second, "bytes_per_second": c.bytes_per_second});
        let kernels = kernels.iter().map(|check| {
        json!({"kernel": check.kernel, "error": check.error, "tolerance": check.tolerance, "passed": check.passed()})
    });
        let counters = counters.iter().map(|(counter, value)| match value {
            Ok(value) => (counter.name(), json!({"value": value})),
            Err(reason) => (counter.name(), json!({"absent": reason})),
        });
        json!({
            "device": device.name,
            "uses": {"kernels": device.execution.kernels.name(), "because": device.execution.reason},
            "measured": ceilings(device.measured),
            "rated": device.rated.map(ceilings),
            "kernels": kernels.collect::<Value>(),
            "counters": counters.collect::<Value>(),
        })
    }

    pub fn table(&self) -> String {
        let Self {
            device,
            kernels,
            counters,
        } = self;
        let mut table = Table::new();
        table
            .load_style(presets::UTF8_FULL_CONDENSED)
            .set_content_arrangement(ContentArrangement::Dynamic);
        table
            .set_width(table.width().unwrap_or(110))
            .set_header(["Device", &device.name]);
        let Execution {
            kernels: kind,
            reason,
            ..
        } = &device.execution;
        table.add_row(["Kernels", &format!("{}, because {reason}", kind.name())]);
        for (name, ceilings) in [
            ("Measured ceilings", Some(device.measured)),
            ("Rated ceilings", device.rated),
        ] {
            if let Some(Ceilings {
                flops_per_second,
                bytes_per_second,
            }) = ceilings
            {
                table.add_row([
                    name,
                    &format!(
                        "{:.0} GFLOP/s, {:.1} GB/s",
                        flops_per_second / 1e9,
                        bytes_per_second / 1e9
                    ),
                ]);
            }
        }
        for check in kernels {
            let verdict = if check.passed() { "ok" } else { "FAILED" };
            let result = format!(
                "{verdict}: error {:.1e}, tolerance {:.0e}",
                check.error, check.tolerance
            );
            table.add_row([format!("Kernel: {}", check.kernel), result]);
        }
        for (counter, value) in counters {
            let result = value.as_ref().map_or_else(
                |reason| format!("absent: {reason}"),
                |value| format!("ok: {value:.2}"),
            );
            table.add_row([format!("Counter: {}", counter.name()), result]);
        }
        table.to_string()
    }
}
