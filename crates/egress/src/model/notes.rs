//! Adds our notes to the results of tool calls. The agent never sees them, so each is added again
//! whenever a request repeats its result; a history that changed would miss the prompt cache.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use super::json::{Edit, JsonNode, escape};
use crate::recent::Recent;

/// A search that is refused a thousand files must not fill the model's context.
const MAX_WAITING: usize = 16;

#[derive(Default)]
pub struct Notes {
    /// What is refused while the agent starts is of no use to the model.
    has_begun: bool,
    waiting: Vec<String>,
    /// By the hash of a result's id, and of how many results before it have the same.
    given: Recent<u64, String>,
    hasher: RandomState,
}

/// One tool call's result in a request.
pub struct ToolResult<'a> {
    id: &'a [u8],
    pub node: JsonNode<'a>,
    /// The key of its content, and the type of a text part in that.
    content: &'static str,
    part: &'static str,
}

/// The oldest first. The APIs' shapes cannot be taken for one another.
pub fn tool_results(root: JsonNode<'_>) -> Vec<ToolResult<'_>> {
    let mut results = Vec::new();
    for message in root.get("messages").children() {
        let blocks = message.get("content").children().map(|block| (block, "tool_use_id"));
        let found = blocks.filter(|(block, _)| block.get("type").text() == "tool_result");
        let own = (message.get("role").text() == "tool").then_some((message, "tool_call_id"));
        for (node, id) in found.chain(own) {
            results.push(ToolResult { id: node.get(id).raw(), node, content: "content", part: "text" });
        }
    }
    for node in root.get("input").children() {
        let kind = node.get("type").text();
        if matches!(&*kind, "function_call_output" | "custom_tool_call_output" | "apply_patch_call_output") {
            results.push(ToolResult {
                id: node.get("call_id").raw(),
                node,
                content: "output",
                part: "input_text",
            });
        }
    }
    let contents = root.get("request").or(root.get("generateContentRequest")).or(root).get("contents");
    for part in contents.children().flat_map(|content| content.get("parts").children()) {
        let result = part.get("functionResponse").or(part.get("function_response"));
        let node = result.get("response");
        if node.is_object() {
            let content = ["error", "output"].into_iter().find(|key| node.get(key).is_string());
            let id = result.get("id").or(result).raw();
            results.push(ToolResult { id, node, content: content.unwrap_or("agentsh"), part: "text" });
        }
    }
    results
}

impl ToolResult<'_> {
    fn add(&self, note: &str) -> Option<Edit> {
        let (content, note) = (self.node.get(self.content), escape(note));
        match content.raw() {
            // The API rejects text beside the tools that a search has found.
            _ if content.children().any(|block| block.get("tool_name").exists()) => None,
            [b'"', ..] => Some(content.append(&format!("\\n\\n{note}"))),
            [b'[', ..] => Some(content.append(&format!(r#"{{"type":"{}","text":"{note}"}}"#, self.part))),
            b"null" => Some((content.span(), format!("\"{note}\""))),
            b"" => Some(self.node.append(&format!(r#""{}":"{note}""#, self.content))),
            _ => None,
        }
    }
}

impl Notes {
    pub fn push(&mut self, line: String) {
        if self.has_begun && !self.waiting.contains(&line) {
            // The latest is the likeliest to be about the result that gets them.
            self.waiting.drain(..self.waiting.len().saturating_sub(MAX_WAITING - 1));
            self.waiting.push(line);
        }
    }

    /// With `delivers`, the waiting notes go to the last of `results`.
    pub fn edits(&mut self, results: &[ToolResult<'_>], delivers: bool) -> Vec<Edit> {
        self.has_begun |= delivers;
        let (mut seen, mut edits) = (HashMap::<&[u8], usize>::new(), Vec::new());
        for (position, result) in results.iter().enumerate() {
            let earlier = seen.entry(result.id).and_modify(|count| *count += 1).or_default();
            let key = self.hasher.hash_one((result.id, *earlier));
            if delivers && position + 1 == results.len() && !self.waiting.is_empty() {
                let lines: Vec<String> =
                    self.given.remove(&key).into_iter().chain(self.waiting.drain(..)).collect();
                self.given.insert(key, lines.join("\n"));
            }
            edits.extend(self.given.get(&key).and_then(|note| result.add(note)));
        }
        edits
    }
}
