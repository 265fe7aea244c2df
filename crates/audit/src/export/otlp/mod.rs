//! Events as OpenTelemetry log records, over OTLP/HTTP.

mod environment;
mod wire;

use std::time::{Duration, SystemTime};

use agentsh_policy::keywords;
use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::common::v1::{InstrumentationScope, KeyValue};
use opentelemetry_proto::tonic::logs::v1::{LogRecord, ResourceLogs, ScopeLogs};
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::StatusCode;

pub use self::environment::HEADER_VARIABLES;
use self::wire::{Response, Status, any_value, attribute};
use super::Error;
use super::http::{SinkProtocol, SinkReply};
use super::provenance::Provenance;
use super::settings::{OtlpSettings, SinkEndpoint};
use crate::{Event, StoredEvent, TraceContext};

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
        let attributes = resource.into_iter().map(|(key, value)| attribute(key, value)).collect();
        let resource = Resource { attributes, ..Resource::default() };
        Ok(Some((Self { encoding: encoding.unwrap_or_default(), resource }, endpoint)))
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
        let (name, version) = ("agentsh.audit".to_owned(), VERSION.to_owned());
        let scope = Some(InstrumentationScope { name, version, ..Default::default() });
        let logs =
            ScopeLogs { scope, log_records: events.iter().map(record).collect(), ..Default::default() };
        let logs = ResourceLogs {
            resource: Some(self.resource.clone()),
            scope_logs: vec![logs],
            ..Default::default()
        };
        let request = ExportLogsServiceRequest { resource_logs: vec![logs] };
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
    let (number, severity) = if event.is_refusal() || event.kind.to_string().starts_with("audit_") {
        (13, "WARN")
    } else {
        (9, "INFO")
    };
    let trace = TraceContext::parse(event.field("traceparent")).unwrap_or_default();
    let mut attributes = vec![attribute("log.record.uid", event.id.as_str())];
    flatten("agentsh", serde_json::from_str(&stored.json).unwrap_or_default(), &mut attributes);
    LogRecord {
        time_unix_nano: nanos.unwrap_or(0),
        observed_time_unix_nano: nanos.unwrap_or(0),
        severity_number: number,
        severity_text: severity.to_owned(),
        body: Some(any_value(summary(&event).into())),
        dropped_attributes_count: 0,
        attributes,
        trace_id: trace.trace_id,
        span_id: trace.span_id,
        flags: trace.flags.into(),
        event_name: format!("agentsh.{}", event.kind),
    }
}

/// Most back ends can search only flat attributes.
fn flatten(name: &str, value: Value, attributes: &mut Vec<KeyValue>) {
    match value {
        Value::Object(pairs) => {
            pairs.into_iter().for_each(|(key, value)| flatten(&format!("{name}.{key}"), value, attributes));
        }
        value => attributes.push(attribute(name, value)),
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
