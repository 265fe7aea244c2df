//! Finds the tool calls in a reply, event by event, and renames those that are refused.

use std::collections::HashSet;
use std::io;

use agentsh_policy::mcp::ToolName;
use bytes::Bytes;
use hyper::HeaderMap;

use super::{ToolJudge, model_name};
use crate::model::frames::Frames;
use crate::model::json::{self, Edit, Json, JsonNode};
use crate::observer::AppAction;
use crate::proxy::body::BodyFilter;

/// No agent has a tool of this name.
const REFUSED: &str = "refused_by_agentsh";

pub struct Calls {
    judge: ToolJudge,
    frames: Frames,
    /// The ids of the calls that have been logged, since some APIs give a call in several events.
    logged: HashSet<Vec<u8>>,
}

/// Every object of an event that has the `name` of a tool which the agent is to run.
fn calls_in(event: JsonNode<'_>) -> Vec<JsonNode<'_>> {
    let response = event.get("response").or(event);
    let blocks = event.get("message").or(event).get("content").children().chain([event.get("content_block")]);
    let items = response.get("output").children().chain([event.get("item")]);
    let is_call = |it: &JsonNode<'_>| {
        matches!(&*it.get("type").text(), "tool_use" | "function_call" | "custom_tool_call")
    };
    let mut calls: Vec<JsonNode<'_>> = blocks.chain(items).filter(is_call).collect();
    for message in event.get("choices").children().map(|it| it.get("message").or(it.get("delta"))) {
        calls.extend(message.get("tool_calls").children().map(|it| it.get("function").or(it.get("custom"))));
        calls.push(message.get("function_call"));
    }
    let parts =
        response.get("candidates").children().flat_map(|it| it.get("content").get("parts").children());
    calls.extend(parts.map(|part| part.get("functionCall")));
    calls
}

impl Calls {
    pub fn new(judge: ToolJudge) -> Self {
        Self { judge, frames: Frames::default(), logged: HashSet::new() }
    }

    fn edits(&mut self, call: JsonNode<'_>) -> Vec<Edit> {
        let (name_node, namespace) = (call.get("name"), call.get("namespace"));
        let model_name = model_name(&namespace.text(), name_node.text().trim());
        let Some(name) = ToolName::from_model(&model_name) else {
            return Vec::from_iter(self.judge.guard_script(call));
        };
        let (rule, id) = (self.judge.judge_call(&model_name, &name), call.get("call_id").raw());
        if id.is_empty() || self.logged.insert(id.to_vec()) {
            self.judge.log(AppAction::CALL, &name, &rule);
        }
        let nodes = [name_node, namespace].into_iter().filter(|node| rule.refuses() && node.is_string());
        nodes.map(|node| node.set(REFUSED)).collect()
    }

    fn pass(&mut self, frame: &[u8], output: &mut Vec<u8>) -> io::Result<()> {
        let payload = self.frames.payload(frame);
        let edits = match Json::parse(&payload) {
            Ok(json) => calls_in(json.root()).into_iter().flat_map(|call| self.edits(call)).collect(),
            // The agent's parser may take what ours does not.
            Err(cause) if payload.trim_ascii_start().starts_with(b"{") => {
                return Err(io::Error::other(cause));
            }
            Err(_) => Vec::new(),
        };
        output.extend(json::apply(frame, edits));
        Ok(())
    }
}

impl BodyFilter for Calls {
    fn push(&mut self, input: &mut Bytes, output: &mut Vec<u8>) -> io::Result<()> {
        self.frames.push(&std::mem::take(input));
        while let Some(frame) = self.frames.next() {
            self.pass(&frame, output)?;
        }
        self.frames.check_length(0)
    }

    fn finish(&mut self, output: &mut Vec<u8>, _: Option<&mut HeaderMap>) -> io::Result<()> {
        self.frames.rest().map_or(Ok(()), |frame| self.pass(&frame, output))
    }
}
