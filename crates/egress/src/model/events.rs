//! Where each API's replies have tool calls, text and token counts. A reply is known by its shape, so
//! that it is understood at any path.

use super::json::JsonNode;
use super::restore::Syntax;
use crate::agent::Usage;

/// A text that is streamed: the index of its block, item or choice, and its place within that.
pub type Channel = (u64, u64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Payload {
    Call(Syntax),
    Prose,
    /// The input of a tool that runs at the provider, which is to get no secret.
    Remote,
}

pub enum Delta<'a> {
    /// Says what a channel carries, where its fragments do not.
    Begin(Channel, Payload),
    Fragment(Channel, Payload, JsonNode<'a>),
    /// A string, or an object. With a channel, it repeats what was streamed there.
    Whole(Option<Channel>, Payload, JsonNode<'a>),
    /// Ends every channel of this block, item or choice.
    End(u64),
    /// The client may hang up now.
    Last,
}

const JSON: Payload = Payload::Call(Syntax::Json);

pub fn read<'a>(event: JsonNode<'a>, usage: &mut Usage) -> Vec<Delta<'a>> {
    let mut pieces = Vec::new();
    let kind = event.get("type").text();
    // OpenAI's events, and Gemini's with a login, wrap what a plain reply is.
    let response = event.get("response").or(event);
    if let Some(kind) = kind.strip_prefix("response.") {
        responses_event(kind, event, &mut pieces);
    } else {
        anthropic(&kind, event, &mut pieces);
    }
    response.get("output").children().for_each(|item| responses_item(item, &mut pieces));
    event.get("choices").children().for_each(|choice| chat(choice, &mut pieces));
    response.get("candidates").children().for_each(|candidate| gemini(candidate, &mut pieces));
    count(response.get("usage").or(event.get("message").get("usage")), response.get("usageMetadata"), usage);
    pieces
}

fn index(node: JsonNode<'_>, key: &str) -> u64 {
    node.get(key).number().unwrap_or(0)
}

fn freeform(name: JsonNode<'_>) -> Payload {
    Payload::Call(match &*name.text() {
        "exec" | "js" | "js_repl" => Syntax::JavaScript,
        _ => Syntax::Freeform,
    })
}

fn anthropic<'a>(kind: &str, event: JsonNode<'a>, pieces: &mut Vec<Delta<'a>>) {
    let whole = |block: JsonNode<'a>| match &*block.get("type").text() {
        "tool_use" => Some(Delta::Whole(None, JSON, block.get("input"))),
        "text" => Some(Delta::Whole(None, Payload::Prose, block.get("text"))),
        _ => None,
    };
    let (channel, delta) = ((index(event, "index"), 0), event.get("delta"));
    match kind {
        "message" | "message_start" => {
            pieces.extend(event.get("message").or(event).get("content").children().filter_map(whole));
        }
        "content_block_start" => {
            let block = event.get("content_block");
            pieces.push(whole(block).unwrap_or(Delta::Begin(channel, Payload::Remote)));
        }
        "content_block_delta" => {
            pieces.push(Delta::Fragment(channel, JSON, delta.get("partial_json")));
            pieces.push(Delta::Fragment(channel, Payload::Prose, delta.get("text")));
        }
        "content_block_stop" => pieces.push(Delta::End(channel.0)),
        "message_stop" | "error" => pieces.push(Delta::Last),
        _ => {}
    }
}

fn responses_event<'a>(kind: &str, event: JsonNode<'a>, pieces: &mut Vec<Delta<'a>>) {
    let (channel, item) = ((index(event, "output_index"), index(event, "content_index")), event.get("item"));
    let (name, stage) = kind.rsplit_once('.').unwrap_or((kind, ""));
    if stage == "done" {
        pieces.push(Delta::End(channel.0));
    }
    let (content, key) = match name {
        "function_call_arguments" => (JSON, "arguments"),
        "custom_tool_call_input" => (Payload::Call(Syntax::Freeform), "input"),
        "output_text" => (Payload::Prose, "text"),
        "content_part" => {
            return pieces.push(Delta::Whole(None, Payload::Prose, event.get("part").get("text")));
        }
        "output_item" => {
            if item.get("type").text() == "custom_tool_call" {
                pieces.push(Delta::Begin(channel, freeform(item.get("name"))));
            }
            return responses_item(item, pieces);
        }
        "completed" | "incomplete" | "failed" => return pieces.push(Delta::Last),
        _ => return,
    };
    pieces.push(match stage {
        "delta" => Delta::Fragment(channel, content, event.get("delta")),
        _ => Delta::Whole(Some(channel), content, event.get(key)),
    });
}

fn responses_item<'a>(item: JsonNode<'a>, pieces: &mut Vec<Delta<'a>>) {
    let mut whole = |content, node| pieces.push(Delta::Whole(None, content, node));
    match &*item.get("type").text() {
        "function_call" => whole(JSON, item.get("arguments")),
        "custom_tool_call" => whole(freeform(item.get("name")), item.get("input")),
        "local_shell_call" => whole(JSON, item.get("action")),
        "apply_patch_call" => whole(JSON, item.get("operation")),
        "message" => item.get("content").children().for_each(|part| whole(Payload::Prose, part.get("text"))),
        _ => {}
    }
}

fn chat<'a>(choice: JsonNode<'a>, pieces: &mut Vec<Delta<'a>>) {
    let (number, delta) = (index(choice, "index"), choice.get("delta"));
    let message = choice.get("message").or(delta);
    let piece = |place, content, node| {
        if choice.get("message").exists() {
            Delta::Whole(None, content, node)
        } else {
            Delta::Fragment((number, place), content, node)
        }
    };
    pieces.push(piece(0, Payload::Prose, message.get("content")));
    pieces.push(piece(1, JSON, message.get("function_call").get("arguments")));
    for (position, call) in (0..).zip(message.get("tool_calls").children()) {
        let (place, custom) =
            (call.get("index").number().unwrap_or(position).saturating_add(2), call.get("custom"));
        if custom.get("name").exists() {
            pieces.push(Delta::Begin((number, place), freeform(custom.get("name"))));
        }
        pieces.push(piece(place, freeform(custom.get("name")), custom.get("input")));
        pieces.push(piece(place, JSON, call.get("function").get("arguments")));
    }
    if !choice.get("finish_reason").text().is_empty() {
        pieces.push(Delta::End(number));
    }
}

fn gemini<'a>(candidate: JsonNode<'a>, pieces: &mut Vec<Delta<'a>>) {
    let number = index(candidate, "index");
    for part in candidate.get("content").get("parts").children() {
        let call = part.get("functionCall");
        pieces.push(Delta::Whole(None, JSON, call.get("args")));
        for argument in call.get("partialArgs").children() {
            pieces.push(Delta::Fragment(
                (number, 1),
                Payload::Call(Syntax::Text),
                argument.get("stringValue"),
            ));
            if argument.get("willContinue").raw() != b"true" {
                pieces.push(Delta::End(number));
            }
        }
        if part.get("thought").raw() != b"true" {
            pieces.push(Delta::Fragment((number, 0), Payload::Prose, part.get("text")));
        }
    }
    if candidate.get("finishReason").exists() {
        pieces.push(Delta::End(number));
    }
}

/// A stream gives running totals, so the largest figure holds.
fn count(usage: JsonNode<'_>, google: JsonNode<'_>, total: &mut Usage) {
    let sum = |node: JsonNode<'_>, keys: &[&str]| {
        keys.iter().filter_map(|key| node.get(key).number()).reduce(u64::saturating_add)
    };
    let details = usage.get("input_tokens_details").or(usage.get("prompt_tokens_details"));
    // Anthropic alone leaves the cached tokens out of `input_tokens`.
    let input = sum(usage, &["prompt_tokens"])
        .or(sum(usage, &["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"]))
        .or(sum(google, &["promptTokenCount"]));
    let output = sum(usage, &["completion_tokens"])
        .or(sum(usage, &["output_tokens"]))
        .or(sum(google, &["candidatesTokenCount", "thoughtsTokenCount"]));
    let cached = sum(usage, &["cache_read_input_tokens"])
        .or(sum(details, &["cached_tokens"]))
        .or(sum(google, &["cachedContentTokenCount"]));
    total.input_tokens = total.input_tokens.max(input);
    total.output_tokens = total.output_tokens.max(output);
    total.cached_tokens = total.cached_tokens.max(cached);
}
