//! One OpenTelemetry trace for each request, written from its receipt when it ends.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result};
use brim_backend::{Input, Request};
use brim_ledger::Entry;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanKind, Status, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Array, Context, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use serde_json::Value;

use crate::outcome::Outcome;

/// The headers that tie a request's trace to the client's own.
pub const TRACE_HEADERS: [&str; 2] = ["traceparent", "tracestate"];

pub struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

/// What a trace needs beside the ledger's entry.
pub struct PendingSpan {
    parent: Context,
    operation: &'static str,
    attributes: Vec<KeyValue>,
}

impl PendingSpan {
    pub fn new(headers: &HashMap<String, String>) -> Self {
        Self {
            parent: TraceContextPropagator::new().extract(headers),
            operation: "text_completion",
            attributes: Vec::new(),
        }
    }

    pub fn describe(&mut self, request: &Request) {
        if matches!(request.inputs[..], [Input::Chat(_)]) {
            self.operation = "chat";
        }
        let attributes = [
            ("max_tokens", request.max_tokens.map(Into::into)),
            ("choice.count", request.n.map(Into::into)),
            ("temperature", request.sampling.temperature.map(Into::into)),
            ("top_p", request.sampling.top_p.map(Into::into)),
        ];
        let named = |(name, value): (&str, Option<opentelemetry::Value>)| {
            Some(KeyValue::new(format!("gen_ai.request.{name}"), value?))
        };
        self.attributes
            .extend(attributes.into_iter().filter_map(named));
    }
}

impl Traces {
    /// `None` unless OpenTelemetry's own variables name an endpoint.
    pub fn from_environment() -> Result<Option<Self>> {
        let variable = |name| std::env::var(name).unwrap_or_default().to_lowercase();
        let endpoints = variable("OTEL_EXPORTER_OTLP_ENDPOINT")
            + &variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT");
        if endpoints.is_empty()
            || variable("OTEL_SDK_DISABLED") == "true"
            || variable("OTEL_TRACES_EXPORTER") == "none"
        {
            return Ok(None);
        }
        let exporter = opentelemetry_otlp::SpanExporter::builder()
            .build()
            .context("can't export traces; check the OTEL_EXPORTER_OTLP variables")?;
        let mut resource = Resource::builder();
        if variable("OTEL_SERVICE_NAME").is_empty()
            && !variable("OTEL_RESOURCE_ATTRIBUTES").contains("service.name=")
        {
            resource = resource.with_service_name("brim");
        }
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter)
            .with_resource(resource.build())
            .build();
        Ok(Some(Self {
            tracer: provider.tracer("brim"),
            provider,
        }))
    }

    /// `ages` are how long ago it arrived, joined a batch, and had its first token.
    pub fn write(
        &self,
        span: PendingSpan,
        model: &str,
        (entry, outcome): (&Entry, Outcome),
        ages: [Option<Duration>; 3],
    ) {
        let (now, bill) = (SystemTime::now(), &entry.bill);
        let starts = ages.map(|age| age.map(|age| now - age));
        let (mut attributes, cached) = (span.attributes, bill.tokens.cached as i64);
        attributes.extend([
            KeyValue::new("gen_ai.operation.name", span.operation),
            KeyValue::new("gen_ai.provider.name", "brim"),
            KeyValue::new("gen_ai.request.model", model.to_owned()),
            KeyValue::new("gen_ai.response.model", model.to_owned()),
            KeyValue::new("gen_ai.response.id", entry.id.simple().to_string()),
            KeyValue::new("gen_ai.usage.input_tokens", bill.tokens.prompt as i64),
            KeyValue::new("gen_ai.usage.cache_read.input_tokens", cached),
            KeyValue::new("gen_ai.usage.output_tokens", bill.tokens.output as i64),
            KeyValue::new("brim.tenant", entry.labels.tenant.clone()),
            KeyValue::new("brim.class", entry.labels.class.clone()),
            KeyValue::new("brim.cost", bill.cost),
            match outcome.is_answer() {
                true => KeyValue::new(
                    "gen_ai.response.finish_reasons",
                    opentelemetry::Value::Array(Array::String(vec![outcome.name().into()])),
                ),
                false => KeyValue::new("error.type", outcome.name()),
            },
        ]);
        let receipt = serde_json::json!(bill.receipt);
        flatten("brim.receipt".into(), receipt, &mut attributes);
        let name = format!("{} {model}", span.operation);
        let mut request = (self.tracer.span_builder(name))
            .with_kind(SpanKind::Server)
            .with_start_time(starts[0].unwrap_or(now))
            .with_attributes(attributes)
            .start_with_context(&self.tracer, &span.parent);
        if !outcome.is_answer() {
            request.set_status(Status::error(outcome.name()));
        }
        let context = span.parent.with_span(request);
        for (name, start, end) in [
            ("queue", starts[0], starts[1]),
            ("prefill", starts[1], starts[2]),
            ("decode", starts[2], None),
        ] {
            if let Some(start) = start {
                let phase = self.tracer.span_builder(name).with_start_time(start);
                phase
                    .start_with_context(&self.tracer, &context)
                    .end_with_timestamp(end.unwrap_or(now));
            }
        }
        context.span().end_with_timestamp(now);
    }

    /// Sends what is left, and waits for that.
    pub fn close(&self) {
        if let Err(error) = self.provider.shutdown() {
            tracing::warn!("can't send the last traces: {error}");
        }
    }
}

fn flatten(key: String, value: Value, attributes: &mut Vec<KeyValue>) {
    match value {
        // The commit comes after the trace.
        _ if key.ends_with(".recorded") => {}
        Value::Object(fields) => fields
            .into_iter()
            .for_each(|(name, value)| flatten(format!("{key}.{name}"), value, attributes)),
        Value::Number(number) => attributes.push(match number.as_i64() {
            Some(whole) => KeyValue::new(key, whole),
            None => KeyValue::new(key, number.as_f64().unwrap_or_default()),
        }),
        Value::Bool(flag) => attributes.push(KeyValue::new(key, flag)),
        Value::String(text) => attributes.push(KeyValue::new(key, text)),
        Value::Null | Value::Array(_) => {}
    }
}
