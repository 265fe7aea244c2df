//! Masks every string of a request, except those that no model reads as text and that must not change.

use std::borrow::Cow;
use std::sync::Arc;

use agentsh_dlp::Secrets;

use super::json::{self, Edit, Json, JsonNode};

/// How many levels of JSON within a JSON string are decoded. Deeper ones are searched as text.
const MAX_NESTING: usize = 4;
/// Outside a tool call, a shorter value would turn up by chance.
const MIN_RESTORED: usize = 8;
const MIN_RESTORED_IN_CALL: usize = 4;

/// A value as it was put into a tool call. The agent will send it back in its history, and perhaps in
/// the call's output, where no detector may know it without the text that it was first seen in.
pub struct Restored {
    pub spelling: String,
    pub marker: String,
    /// The spelling is the value's own, and not one with quotes or escapes.
    pub is_plain: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum JsonPlace {
    /// The API gives the keys here their meaning.
    Protocol,
    /// A tool call's input, as JSON in a string.
    Arguments,
    Call,
    Data,
}

pub struct Masker<'a> {
    secrets: &'a Secrets,
    /// The longest first.
    restored: Vec<Arc<Restored>>,
    nesting: usize,
    pub count: u64,
}

impl<'a> Masker<'a> {
    pub fn new(secrets: &'a Secrets, mut restored: Vec<Arc<Restored>>) -> Self {
        restored.sort_by_key(|it| std::cmp::Reverse(it.spelling.len()));
        Self { secrets, restored, nesting: 0, count: 0 }
    }

    pub fn request(&mut self, root: JsonNode<'_>) -> Vec<Edit> {
        let mut edits = Vec::new();
        self.walk(root, "", JsonPlace::Protocol, &mut edits);
        edits
    }

    /// `name` is the key that `node`, or the array that holds it, stands under.
    fn walk(&mut self, node: JsonNode<'_>, name: &str, place: JsonPlace, edits: &mut Vec<Edit>) {
        if node.is_string() {
            return edits.extend(self.string(&node.text(), place).map(|masked| node.set(&masked)));
        }
        let place = if place == JsonPlace::Arguments { JsonPlace::Call } else { place };
        if node.is_array() {
            return node.children().for_each(|child| self.walk(child, name, place, edits));
        }
        let object =
            Object { name, kind: node.get("type").text(), is_signed: node.get("signature").exists() };
        for (key, value) in node.members() {
            let text = key.text();
            edits.extend(self.flat(&text, place).map(|masked| key.set(&masked)));
            if place != JsonPlace::Protocol {
                self.walk(value, &text, place, edits);
            } else if !value.is_string() || !object.is_opaque(&text, value) {
                self.walk(value, &text, object.place_of(&text), edits);
            }
        }
    }

    fn string(&mut self, text: &str, place: JsonPlace) -> Option<String> {
        let may_be_json = self.nesting < MAX_NESTING && text.trim_start().starts_with(['{', '[']);
        let has_escapes = may_be_json && text.contains('\\');
        if (has_escapes || may_be_json && place == JsonPlace::Arguments)
            && let Ok(json) = Json::parse(text.as_bytes())
            && (place == JsonPlace::Arguments || is_envelope(json.root()))
        {
            return self.nested(text, &json, place);
        }
        // As text first, so that a marker in a JSON file stands for the very bytes that the file has.
        let flat = self.flat(text, place);
        let text = flat.as_deref().unwrap_or(text);
        let json = has_escapes.then(|| Json::parse(text.as_bytes()).ok()).flatten();
        json.and_then(|json| self.nested(text, &json, place)).or(flat)
    }

    fn nested(&mut self, text: &str, json: &Json<'_>, place: JsonPlace) -> Option<String> {
        let mut edits = Vec::new();
        self.nesting += 1;
        self.walk(
            json.root(),
            "",
            if place == JsonPlace::Protocol { JsonPlace::Data } else { place },
            &mut edits,
        );
        self.nesting -= 1;
        (!edits.is_empty())
            .then(|| String::from_utf8_lossy(&json::apply(text.as_bytes(), edits)).into_owned())
    }

    fn flat(&mut self, text: &str, place: JsonPlace) -> Option<String> {
        // A call goes back as the model wrote it. Elsewhere a restored value may be part of a longer secret.
        let is_call = matches!(place, JsonPlace::Arguments | JsonPlace::Call);
        let first = if is_call { self.again(text, true) } else { self.detect(text) };
        let text = first.as_deref().unwrap_or(text);
        if is_call { self.detect(text) } else { self.again(text, false) }.or(first)
    }

    fn detect(&mut self, text: &str) -> Option<String> {
        let masked = self.secrets.mask(text);
        self.count += masked.found.values().sum::<u64>();
        if let Cow::Owned(text) = masked.text { Some(text) } else { None }
    }

    /// Masks the values that were restored earlier.
    fn again(&mut self, text: &str, is_call: bool) -> Option<String> {
        let mut masked: Option<String> = None;
        for Restored { spelling, marker, is_plain } in self.restored.iter().map(Arc::as_ref) {
            let applies = if is_call {
                spelling.len() >= MIN_RESTORED_IN_CALL
            } else {
                *is_plain && spelling.len() >= MIN_RESTORED
            };
            let text = masked.as_deref().unwrap_or(text);
            if !applies || !text.contains(spelling) {
                continue;
            }
            let (mut output, mut done) = (String::new(), 0);
            let end = text.len()..text.len();
            for other in self.secrets.markers_in(text.as_bytes()).into_iter().chain([end]) {
                let between = &text[done.min(other.start)..other.start];
                self.count += between.matches(spelling).count() as u64;
                output.extend([&between.replace(spelling, marker), &text[other.clone()]]);
                done = other.end;
            }
            masked = Some(output);
        }
        masked
    }
}

/// An object of the protocol.
struct Object<'a> {
    name: &'a str,
    kind: Cow<'a, str>,
    is_signed: bool,
}

impl Object<'_> {
    /// Whether the string under `key` is an identifier, a signature, ciphertext or encoded media.
    fn is_opaque(&self, key: &str, value: JsonNode<'_>) -> bool {
        match key {
            "type" | "role" | "id" | "call_id" | "tool_call_id" | "tool_use_id" => true,
            "model" | "project" | "cloudaicompanionProject" | "duetProject" | "previous_response_id" => true,
            "signature" | "thoughtSignature" | "thought_signature" => true,
            "encrypted_content" | "encrypted_index" | "reasoning_opaque" | "file_data" => true,
            // The model wrote it, nothing is restored in it, and the API refuses it if it has changed.
            "thinking" => self.is_signed,
            "data" => {
                matches!(&*self.kind, "base64" | "redacted_thinking" | "reasoning.encrypted")
                    || matches!(self.name, "inlineData" | "inline_data" | "input_audio")
            }
            "result" => self.kind == "image_generation_call",
            "url" | "image_url" => {
                let head = value.raw().split(|&byte| byte == b',').next().unwrap_or_default();
                head.starts_with(b"\"data:") && head.ends_with(b";base64")
            }
            _ => false,
        }
    }

    fn place_of(&self, key: &str) -> JsonPlace {
        match (key, self.name) {
            ("arguments", _) => JsonPlace::Arguments,
            ("args", _) | ("input", "custom") => JsonPlace::Call,
            ("input" | "action" | "operation", _)
                if self.kind.ends_with("tool_use") || self.kind.ends_with("_call") =>
            {
                JsonPlace::Call
            }
            ("response", "functionResponse" | "function_response") => JsonPlace::Data,
            _ => JsonPlace::Protocol,
        }
    }
}

/// Codex wraps what a command printed in JSON, whose escapes are no part of any file.
fn is_envelope(root: JsonNode<'_>) -> bool {
    root.get("output").is_string()
        && ["metadata", "exit_code", "wall_time_seconds"].iter().any(|key| root.get(key).exists())
}
