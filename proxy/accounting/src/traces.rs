//! One OpenTelemetry trace for each request, written from its receipt when it ends.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result};
use brim_backend::{Constraint, FinishReason, Request};
use brim_ledger::Entry;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanKind, Status, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Array, Context, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use serde_json::Value;

use crate::operation::Operation;
use crate::outcome::Outcome;

/// The headers that tie a request's trace to the client's own.
pub const TRACE_HEADERS: [&str; 2] = ["traceparent", "tracestate"];

pub struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

/// What a trace needs beside the ledger's entry.
pub struct PendingSpan {
    /// One for each choice, in order.
    pub finish_reasons: Vec<FinishReason>,
    parent: Context,
    operation: &'static str,
    is_streamed: bool,
    attributes: Vec<KeyValue>,
}

impl PendingSpan {
    pub fn new(
        headers: &HashMap<String, String>,
        operation: Operation,
        response_id: String,
    ) -> Self {
        Self {
            finish_reasons: Vec::new(),
            parent: TraceContextPropagator::new().extract(headers),
            operation: operation.name(),
            is_streamed: false,
            attributes: vec![KeyValue::new("gen_ai.response.id", response_id)],
        }
    }

    /// Stop strings are left out, since they are the caller's text.
    pub fn describe(&mut self, request: &Request) {
        let sampling = &request.sampling;
        let wholes = [
            ("max_tokens", request.max_tokens),
            ("choice.count", request.n.filter(|&n| n != 1)),
            ("seed", sampling.seed.map(|seed| seed as i64)),
        ];
        let doubles = [
            ("temperature", sampling.temperature),
            ("top_p", sampling.top_p),
            ("top_k", sampling.top_k.map(|k| k as f64)),
            ("frequency_penalty", sampling.frequency_penalty),
            ("presence_penalty", sampling.presence_penalty),
        ];
        self.is_streamed = request.streamed;
        self.attributes.extend(parameters(wholes));
        self.attributes.extend(parameters(doubles));
        (self.attributes).extend(parameters([("stream", request.streamed.then_some(true))]));
        if matches!(request.format.constraint, Some(Constraint::Json(_))) {
            (self.attributes).push(KeyValue::new("gen_ai.output.type", "json"));
        }
    }
}

fn parameters<T: Into<opentelemetry::Value>>(
    given: impl IntoIterator<Item = (&'static str, Option<T>)>,
) -> impl Iterator<Item = KeyValue> {
    (given.into_iter())
        .filter_map(|(name, value)| Some(KeyValue::new(format!("gen_ai.request.{name}"), value?)))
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
        let reasons = span.finish_reasons.iter().map(|one| one.name().into());
        if span.is_streamed && bill.tokens.output > 0 {
            let (name, ms) = ("gen_ai.response.time_to_first_chunk", bill.receipt.ttft_ms);
            attributes.push(KeyValue::new(name, ms / 1e3));
        }
        attributes.extend([
            KeyValue::new("gen_ai.operation.name", span.operation),
            KeyValue::new("gen_ai.provider.name", "brim"),
            KeyValue::new("gen_ai.request.model", model.to_owned()),
            KeyValue::new("gen_ai.response.model", model.to_owned()),
            KeyValue::new("gen_ai.usage.input_tokens", bill.tokens.prompt as i64),
            KeyValue::new("gen_ai.usage.cache_read.input_tokens", cached),
            KeyValue::new("gen_ai.usage.output_tokens", bill.tokens.output as i64),
            KeyValue::new("brim.request_id", entry.id.simple().to_string()),
            KeyValue::new("brim.tenant", entry.labels.tenant.clone()),
            KeyValue::new("brim.class", entry.labels.class.clone()),
            KeyValue::new("brim.cost", bill.cost),
            match outcome.is_answer() {
                true => KeyValue::new(
                    "gen_ai.response.finish_reasons",
                    opentelemetry::Value::Array(Array::String(reasons.collect())),
                ),
                false => KeyValue::new("error.type", outcome.name()),
            },
        ]);
        let receipt = brim_backend::Usage::from(bill).receipt_json();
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
            ("decode", starts[2].filter(|_| !bill.is_pooled), None),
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
