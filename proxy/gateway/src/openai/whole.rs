//! A completion that is not streamed, for its route or for a line of a batch.

use brim_backend::Error;
use brim_workers::Workers;
use serde_json::Value;

use super::response::ResponseWriter;
use crate::answer::Answer;

/// About the JSON of one log-probability.
pub const ENTRY_BYTES: usize = 100;

/// A large one is written and encoded on a worker.
pub async fn write<T: Send + 'static>(
    workers: Workers,
    mut writer: ResponseWriter,
    answer: Answer,
    encode: fn(Value) -> T,
) -> Result<T, Error> {
    let (choices, usage) = answer.collect().await?;
    let scored = choices.iter().flat_map(|choice| {
        let of_prompt = choice.echo.iter().flat_map(|echo| &echo.logprobs);
        choice.tokens.iter().chain(of_prompt)
    });
    let verbatim = choices.iter().flat_map(|choice| &choice.verbatim);
    let bytes = (scored.map(|sampled| ENTRY_BYTES * sampled.top.len()))
        .chain(verbatim.map(String::len))
        .sum();
    let write = move || Ok(encode(writer.whole(choices, &usage)));
    workers.run(bytes, write).await
}
