//! Between JSON values and OTLP's, and the replies of a collector.
//!
//! `opentelemetry-proto` has the replies too, but cannot read a count that is written as a string.

use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, KeyValue, KeyValueList};
use serde::{Deserialize, Deserializer};
use serde_json::Value as Json;

#[derive(prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Response {
    #[prost(message, optional, tag = "1")]
    #[serde(alias = "partial_success")]
    pub partial_success: Option<PartialSuccess>,
}

#[derive(prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PartialSuccess {
    #[prost(int64, tag = "1")]
    #[serde(alias = "rejected_log_records", deserialize_with = "number_or_text")]
    pub rejected_log_records: i64,
    #[prost(string, tag = "2")]
    #[serde(alias = "error_message")]
    pub error_message: String,
}

/// The body of a failure.
#[derive(prost::Message, Deserialize)]
#[serde(default)]
pub struct Status {
    #[prost(string, tag = "2")]
    pub message: String,
}

pub fn attribute(key: impl Into<String>, value: impl Into<Json>) -> KeyValue {
    KeyValue { key: key.into(), value: Some(any_value(value.into())), ..KeyValue::default() }
}

pub fn any_value(json: Json) -> AnyValue {
    let value = match json {
        Json::Null => None,
        Json::Bool(truth) => Some(Value::BoolValue(truth)),
        Json::Number(it) => it.as_i64().map(Value::IntValue).or(it.as_f64().map(Value::DoubleValue)),
        Json::String(text) => Some(Value::StringValue(text)),
        Json::Array(items) => {
            Some(Value::ArrayValue(ArrayValue { values: items.into_iter().map(any_value).collect() }))
        }
        Json::Object(pairs) => {
            let values = pairs.into_iter().map(|(key, value)| attribute(key, value)).collect();
            Some(Value::KvlistValue(KeyValueList { values }))
        }
    };
    AnyValue { value }
}

fn number_or_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i64, D::Error> {
    let json = Json::deserialize(deserializer)?;
    Ok(json.as_i64().or_else(|| json.as_str()?.parse().ok()).unwrap_or(0))
}
