//! What a request used and cost, as the client is told.

use brim_meter::{Bill, Receipt};

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Cached tokens included.
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    pub cost: f64,
    pub receipt: Receipt,
}

impl Usage {
    /// The receipt as every API shows it.
    pub fn receipt_json(&self) -> serde_json::Value {
        let mut json = serde_json::json!(self.receipt);
        if let Some(fields) = json.as_object_mut().filter(|_| !self.receipt.has_flops) {
            fields.retain(|name, _| !name.contains("_flops"));
        }
        json
    }
}

impl From<&Bill> for Usage {
    fn from(bill: &Bill) -> Self {
        Self {
            prompt_tokens: bill.tokens.prompt,
            cached_tokens: bill.tokens.cached,
            completion_tokens: bill.tokens.output,
            cost: bill.cost,
            receipt: bill.receipt,
        }
    }
}
