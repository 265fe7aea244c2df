//! Codex gives some models one tool, `exec`, whose JavaScript calls all the others. A script can compute a
//! tool's name, so reading it would not do. Instead each script gets a guard at its start, which takes the
//! refused tools away and prints what it has seen. Neither the guard nor its output reaches the model.

use agentsh_policy::mcp::{Definition, ToolName};
use serde_json::json;

use super::ToolJudge;
use crate::model::json::{Edit, JsonNode, escape};
use crate::observer::AppAction;

const GUARD: &str = include_str!("guard.js");
const BEGIN: &str = "/*agentsh*/";
const END: &str = "/*end of agentsh*/";
/// Begins each line that the guard prints.
const REPORT: &str = "agentsh-mcp-report ";
/// Begins each tool's part in the description of `exec`.
const HEADING: &str = "\n### `";

fn is_exec(node: JsonNode<'_>, kind: &str) -> bool {
    node.get("type").text() == kind && node.get("name").text() == "exec"
}

impl ToolJudge {
    pub(super) fn guard_script(&self, call: JsonNode<'_>) -> Option<Edit> {
        let (input, rules) = (call.get("input"), self.rules());
        let script = Some(input.text()).filter(|it| self.has_code_mode && !it.is_empty())?;
        if !is_exec(call, "custom_tool_call") {
            return None;
        }
        let pinning = rules.pinning.as_ref().map(|it| {
            let pins = self.pins().trusted();
            json!({
                "rule": it.rule.name, "message": it.rule.message, "refuses": it.rule.refuses(),
                "trustsFirst": it.trusts_first && pins.is_ok(), "pins": pins.unwrap_or_default(),
            })
        });
        let report = format!("{REPORT}{}", self.agent.tools.nonce);
        let settings = json!({ "filters": rules.filters(), "pinning": pinning, "report": report });
        // `Function` runs it in the global scope, where no declaration of the script can hide a name from it.
        let source = escape(&format!("const settings = {settings};\n{GUARD}")).replace(END, "");
        let guard = format!("{BEGIN}(() => {{}}).constructor(\"{source}\")();{END}");
        let has_options = script.trim_start_matches([' ', '\t']).starts_with("// @exec:");
        let at = script.find('\n').filter(|_| has_options).map_or(0, |end| end + 1);
        let (options, code) = script.split_at(at);
        // JavaScript ends a comment at other characters too, so code could hide in the line of options.
        let options = options.replace(['\r', '\u{2028}', '\u{2029}'], " ");
        Some(input.set(&format!("{options}{guard}{code}")))
    }

    /// Takes the refused tools out of the description of `exec`.
    pub(super) fn clean_description(&mut self, tool: JsonNode<'_>) -> Option<Edit> {
        let node = tool.get("description");
        let text = Some(node.text()).filter(|text| is_exec(tool, "custom") && text.contains("`tools`"))?;
        self.has_code_mode = true;
        let is_refused = |part: &&str| part.split_once('`').is_some_and(|(name, _)| self.refuses_name(name));
        let kept = text.split(HEADING).filter(|part| !is_refused(part)).collect::<Vec<_>>().join(HEADING);
        (kept.len() < text.len()).then(|| node.set(&kept))
    }

    /// Takes the guard out of an earlier script, and its reports out of an earlier result.
    pub(super) fn clean_item(&self, item: JsonNode<'_>, edits: &mut Vec<Edit>) {
        let (input, output) = (item.get("input"), item.get("output"));
        if is_exec(item, "custom_tool_call")
            && let Some((options, rest)) = input.text().split_once(BEGIN)
            && let Some((_, code)) = rest.split_once(END)
        {
            edits.push(input.set(&format!("{options}{code}")));
        }
        for node in output.children().map(|part| part.get("text")).chain([output]) {
            let text = node.text();
            if text.contains(REPORT) {
                let (reports, kept): (Vec<&str>, Vec<&str>) =
                    text.split_inclusive('\n').partition(|line| line.starts_with(REPORT));
                reports.iter().for_each(|line| self.take_report(item.get("call_id").raw(), line));
                edits.push(node.set(&kept.concat()));
            }
        }
    }

    fn take_report(&self, call_id: &[u8], line: &str) {
        let [_, nonce, what, model_name, hash] = line.split_ascii_whitespace().collect::<Vec<_>>()[..] else {
            return;
        };
        let name = ToolName::from_model(model_name).filter(|_| nonce == self.agent.tools.nonce);
        let Some(name) = name.filter(|_| self.is_new((call_id, line))) else { return };
        let rule = match hash {
            "-" => self.rules().decide(&name, Definition::Later).clone(),
            _ => self.judge_definition(model_name, &name, hash),
        };
        if what == "call" {
            self.log(AppAction::CALL, &name, &rule);
        }
    }
}
