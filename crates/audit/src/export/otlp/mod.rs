//! Events as OpenTelemetry log records, over OTLP/HTTP.

mod environment;
mod wire;

use std::time::{Duration, SystemTime};

use agentsh_policy::keywords;
use prost::Message;
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::StatusCode;

pub use self::environment::HEADER_VARIABLES;
use self::wire::{KeyValue, LogRecord, Request, Resource, ResourceLogs, Response, Scope, ScopeLogs, Status};
use super::http::{SinkProtocol, SinkReply};
use super::provenance::Provenance;
use super::settings::{OtlpSettings, SinkEndpoint};
use super::{Error, unhex};
use crate::{Event, StoredEvent};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const HOLD: Duration = Duration::from_secs(60);
const MAX_REASON_CHARS: usize = 300;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Encoding {
    #[default]
    Protobuf,
    Json,
}

keywords!(Encoding, "protocol", [("http/protobuf", Self::Protobuf), ("http/json", Self::Json)]);

pub struct Otlp {
    encoding: Encoding,
    resource: Resource,
}

impl Otlp {
    /// `None` if its only address is a malformed variable's.
    pub fn new(
        settings: &OtlpSettings,
        provenance: &Provenance,
        warnings: &mut Vec<String>,
    ) -> Result<Option<(Self, SinkEndpoint)>, Error> {
        let mut settings = settings.clone();
        if settings.use_environment {
            warnings.extend(
                environment::apply(&mut settings).iter().map(|cause| format!("{cause}; it is ignored")),
            );
            if settings.endpoint.url.is_none() && environment::names_endpoint() {
                return Ok(None);
            }
        }
        let OtlpSettings { endpoint, encoding, mut resource, .. } = settings;
        if endpoint.url.is_none() {
            return Err(Error::Setup(
                "neither `audit.otlp.endpoint` nor OTEL_EXPORTER_OTLP_ENDPOINT is set".to_owned(),
            ));
        }
        let (host, image) = (provenance.host(), provenance.image());
        for (key, value) in [
            ("service.name", "agentsh"),
            ("service.version", VERSION),
            ("host.name", &host),
            ("container.image.name", &image),
        ] {
            resource.entry(key.to_owned()).or_insert_with(|| value.to_owned());
        }
        let attributes = resource.into_iter().map(|(key, value)| KeyValue::new(key, value)).collect();
        Ok(Some((
            Self { encoding: encoding.unwrap_or_default(), resource: Resource { attributes } },
            endpoint,
        )))
    }

    fn decode<T: Message + DeserializeOwned + Default>(&self, reply: &[u8]) -> T {
        match self.encoding {
            Encoding::Protobuf => T::decode(reply).unwrap_or_default(),
            Encoding::Json => serde_json::from_slice(reply).unwrap_or_default(),
        }
    }
}

impl SinkProtocol for Otlp {
    const NAME: &'static str = "otlp";

    fn content_type(&self) -> &'static str {
        if self.encoding == Encoding::Json { "application/json" } else { "application/x-protobuf" }
    }

    fn encode(&self, events: &[StoredEvent]) -> Vec<u8> {
        let scope = Scope { name: "agentsh.audit".to_owned(), version: VERSION.to_owned() };
        let scope_logs = vec![ScopeLogs { scope, log_records: events.iter().map(record).collect() }];
        let request =
            Request { resource_logs: vec![ResourceLogs { resource: self.resource.clone(), scope_logs }] };
        match self.encoding {
            Encoding::Protobuf => request.encode_to_vec(),
            Encoding::Json => serde_json::to_vec(&request).unwrap_or_default(),
        }
    }

    fn judge(&self, status: StatusCode, reply: &[u8], sent: u64) -> SinkReply {
        let refused = |count, why: String| {
            let why: String = why.chars().take(MAX_REASON_CHARS).collect();
            SinkReply::Refused(count, format!("the collector refused them (HTTP {}): {why}", status.as_u16()))
        };
        match status.as_u16() {
            200..300 => {
                let partial = self.decode::<Response>(reply).partial_success.unwrap_or_default();
                match u64::try_from(partial.rejected_log_records) {
                    Ok(count @ 1..) => refused(count.min(sent), partial.error_message),
                    _ => SinkReply::Taken,
                }
            }
            400 => refused(sent, self.decode::<Status>(reply).message),
            429 | 502..=504 => SinkReply::Retry,
            // OTLP would have us drop these. An expired token or a wrong path must not cost audit events.
            _ => SinkReply::Hold(HOLD),
        }
    }
}

fn record(stored: &StoredEvent) -> LogRecord {
    let event: Event = serde_json::from_str(&stored.json).unwrap_or_default();
    let time = humantime::parse_rfc3339(&event.timestamp).ok();
    let nanos =
        time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_nanos().try_into().ok());
    let is_denial = event.policy.as_ref().is_some_and(|verdict| verdict.effective_decision == "deny");
    let (number, severity) =
        if is_denial || event.kind.to_string().starts_with("audit_") { (13, "WARN") } else { (9, "INFO") };
    let trace = event.fields.get("traceparent").and_then(Value::as_str).and_then(trace_context);
    let (trace_id, span_id, flags) = trace.unwrap_or_default();
    let mut attributes = vec![KeyValue::new("log.record.uid", event.id.as_str())];
    flatten("agentsh", serde_json::from_str(&stored.json).unwrap_or_default(), &mut attributes);
    LogRecord {
        time_unix_nano: nanos.unwrap_or(0),
        observed_time_unix_nano: nanos.unwrap_or(0),
        severity_number: number,
        severity_text: severity.to_owned(),
        body: Value::from(summary(&event)).into(),
        attributes,
        trace_id,
        span_id,
        flags: flags.into(),
        event_name: format!("agentsh.{}", event.kind),
    }
}

/// Most back ends can search only flat attributes.
fn flatten(name: &str, value: Value, attributes: &mut Vec<KeyValue>) {
    match value {
        Value::Object(pairs) => {
            pairs.into_iter().for_each(|(key, value)| flatten(&format!("{name}.{key}"), value, attributes));
        }
        value => attributes.push(KeyValue::new(name, value)),
    }
}

fn summary(event: &Event) -> String {
    let target = [&event.path, &event.domain, &event.remote].into_iter().find(|target| !target.is_empty());
    let target = target.map(|target| format!(" {target}")).unwrap_or_default();
    let verdict = event
        .policy
        .as_ref()
        .map(|verdict| format!(": {} (rule={})", verdict.effective_decision, verdict.rule));
    format!("{}{target}{}", event.kind, verdict.unwrap_or_default())
}

/// The trace id, span id and flags of a W3C `traceparent`, if it is valid.
fn trace_context(traceparent: &str) -> Option<(Vec<u8>, Vec<u8>, u8)> {
    let mut parts = traceparent.split('-');
    let mut next = |length| unhex(parts.next()?.as_bytes()).filter(|bytes| bytes.len() == length);
    let (version, trace, span, flags) = (next(1)?[0], next(16)?, next(8)?, next(1)?[0]);
    let is_set = |id: &[u8]| id.iter().any(|&byte| byte != 0);
    // Only later versions may have more parts.
    let is_valid =
        version != 0xff && (version > 0 || parts.next().is_none()) && is_set(&trace) && is_set(&span);
    is_valid.then_some((trace, span, flags))
}
