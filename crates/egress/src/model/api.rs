//! Which API a request is for, and how that API words an error.

use hyper::{HeaderMap, Response, StatusCode};
use serde_json::json;

use crate::proxy::body::{self, Body};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Vendor {
    Anthropic,
    OpenAi,
    Google,
}

/// By the end of the path, since gateways and clouds put prefixes of their own before it.
const APIS: [(&str, Vendor, &str, Purpose); 11] = [
    ("/messages", Vendor::Anthropic, "anthropic.messages", Purpose::Generate),
    (":rawPredict", Vendor::Anthropic, "anthropic.messages", Purpose::Generate),
    (":streamRawPredict", Vendor::Anthropic, "anthropic.messages", Purpose::Generate),
    ("/messages/count_tokens", Vendor::Anthropic, "anthropic.count_tokens", Purpose::Count),
    ("/chat/completions", Vendor::OpenAi, "openai.chat", Purpose::Generate),
    ("/responses", Vendor::OpenAi, "openai.responses", Purpose::Generate),
    ("/responses/compact", Vendor::OpenAi, "openai.compact", Purpose::Generate),
    ("/responses/input_tokens", Vendor::OpenAi, "openai.count_tokens", Purpose::Count),
    (":generateContent", Vendor::Google, "gemini.generate", Purpose::Generate),
    (":streamGenerateContent", Vendor::Google, "gemini.generate", Purpose::Generate),
    (":countTokens", Vendor::Google, "gemini.count_tokens", Purpose::Count),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Generate,
    /// No model reads the request.
    Count,
    Unknown,
}

#[derive(Debug, Clone, Copy)]
pub struct ModelApi {
    vendor: Vendor,
    pub name: &'static str,
    pub purpose: Purpose,
}

impl ModelApi {
    pub fn of(path: &str, headers: &HeaderMap) -> Self {
        if let Some(&(_, vendor, name, purpose)) =
            APIS.iter().find(|it| path.trim_end_matches('/').ends_with(it.0))
        {
            return Self { vendor, name, purpose };
        }
        let vendor = if headers.contains_key("anthropic-version") {
            Vendor::Anthropic
        } else if headers.contains_key("x-goog-api-client") || headers.contains_key("x-goog-api-key") {
            Vendor::Google
        } else {
            Vendor::OpenAi
        };
        Self { vendor, name: "other", purpose: Purpose::Unknown }
    }

    /// An error that the API's clients can parse, and so show to their user.
    pub fn error(self, status: StatusCode, message: &str) -> Response<Body> {
        let (kind, google) = match status {
            StatusCode::FORBIDDEN => ("permission_error", "PERMISSION_DENIED"),
            StatusCode::BAD_GATEWAY => ("api_error", "UNAVAILABLE"),
            _ => ("invalid_request_error", "INVALID_ARGUMENT"),
        };
        let error = match self.vendor {
            Vendor::Anthropic => json!({"type": "error", "error": {"type": kind, "message": message}}),
            Vendor::OpenAi => {
                json!({"error": {"type": kind, "message": message, "param": null, "code": null}})
            }
            Vendor::Google => {
                json!({"error": {"code": status.as_u16(), "status": google, "message": message}})
            }
        };
        body::reply(status, "application/json", error.to_string())
    }
}

/// Google's APIs have it in the path, as `/models/NAME:METHOD`.
pub fn model_in(path: &str) -> Option<&str> {
    Some(path.rsplit_once("/models/")?.1.rsplit_once(':')?.0)
}
