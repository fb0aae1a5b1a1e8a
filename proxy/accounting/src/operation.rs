//! The kinds of request.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Chat,
    TextCompletion,
    Embeddings,
    Rerank,
}

impl Operation {
    /// For a trace. The first three are OpenTelemetry's.
    pub(crate) fn name(self) -> &'static str {
        ["chat", "text_completion", "embeddings", "rerank"][self as usize]
    }

    pub(crate) fn pools(self) -> bool {
        matches!(self, Self::Embeddings | Self::Rerank)
    }
}
