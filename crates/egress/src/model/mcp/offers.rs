//! Takes refused tools out of a request. The APIs' shapes cannot be taken for one another.

use agentsh_base::digest::sha256;
use agentsh_policy::mcp::{Definition, ToolName};
use agentsh_policy::{Decision, Rule};

use super::{ToolJudge, model_name};
use crate::model::json::{Edit, JsonNode, escape};
use crate::observer::AppAction;

/// The keys under which the APIs have a tool's schema.
const SCHEMAS: [&str; 4] = ["input_schema", "parameters", "parametersJsonSchema", "parameters_json_schema"];

/// Removes those of an array's values for which `is_refused`. True if that leaves it empty.
fn remove<'a>(
    array: JsonNode<'a>,
    edits: &mut Vec<Edit>,
    mut is_refused: impl FnMut(JsonNode<'a>, &mut Vec<Edit>) -> bool,
) -> bool {
    let values: Vec<JsonNode<'a>> = array.children().filter(|_| array.is_array()).collect();
    let mut has_kept = false;
    for (index, value) in values.iter().enumerate() {
        let mut inner = Vec::new();
        if !is_refused(*value, &mut inner) {
            edits.extend(inner);
            has_kept = true;
        } else if has_kept {
            edits.push((values[index - 1].span().end..value.span().end, String::new()));
        } else {
            let end = values.get(index + 1).map_or(value.span().end, |next| next.span().start);
            edits.push((value.span().start..end, String::new()));
        }
    }
    !has_kept && !values.is_empty()
}

/// Without white space, and with each string in one spelling.
fn compact(node: JsonNode<'_>, output: &mut String) {
    let (open, close) = match node.raw().first() {
        None => return output.push_str("null"),
        Some(b'"') => return output.extend(["\"", &escape(&node.text()), "\""]),
        Some(b'{') => ('{', '}'),
        Some(b'[') => ('[', ']'),
        Some(_) => return output.push_str(&String::from_utf8_lossy(node.raw())),
    };
    output.push(open);
    for (index, child) in node.children().enumerate() {
        output.extend((index > 0).then_some(if open == '{' && index % 2 == 1 { ':' } else { ',' }));
        compact(child, output);
    }
    output.push(close);
}

fn content_hash(name: &ToolName, tool: JsonNode<'_>) -> String {
    let (name, description) = (escape(&name.tool), escape(&tool.get("description").text()));
    let mut text = format!(r#"{{"name":"{name}","description":"{description}","inputSchema":"#);
    compact(SCHEMAS.iter().fold(tool.get(SCHEMAS[0]), |found, key| found.or(tool.get(key))), &mut text);
    text.push('}');
    sha256(text.as_bytes())
}

impl ToolJudge {
    /// What to change in a request before it is masked.
    pub fn request(&mut self, root: JsonNode<'_>) -> Vec<Edit> {
        let (root, mut edits) =
            (root.get("request").or(root.get("generateContentRequest")).or(root), Vec::new());
        remove(root.get("mcp_servers"), &mut edits, |server, _| self.refuses_remote(server.get("name")));
        for list in [root.get("tools"), root.get("functions")] {
            self.filter(list, "", &mut edits);
        }
        for item in root.get("input").children() {
            // Codex gives tools in items of the conversation too, such as the results of a search.
            self.filter(item.get("tools"), "", &mut edits);
            self.clean_item(item, &mut edits);
        }
        for content in root.get("messages").children().map(|message| message.get("content")) {
            edits.extend(self.without_names(content));
            for block in content.children().filter(|_| content.is_array()) {
                edits.extend(self.without_names(block.get("text")));
                self.without_references(block.get("content"), &mut edits);
            }
        }
        edits
    }

    /// True if no tool is left.
    fn filter(&mut self, list: JsonNode<'_>, namespace: &str, edits: &mut Vec<Edit>) -> bool {
        remove(list, edits, |entry, edits| {
            let declarations = entry.get("functionDeclarations").or(entry.get("function_declarations"));
            match &*entry.get("type").text() {
                _ if declarations.exists() => self.filter(declarations, "", edits),
                "namespace" => self.filter(entry.get("tools"), &entry.get("name").text(), edits),
                "mcp" => self.refuses_remote(entry.get("server_label")),
                "mcp_toolset" => self.refuses_remote(entry.get("mcp_server_name")),
                _ => self.refuses_tool(
                    entry.get("function").or(entry.get("custom")).or(entry),
                    namespace,
                    edits,
                ),
            }
        })
    }

    fn refuses_tool(&mut self, tool: JsonNode<'_>, namespace: &str, edits: &mut Vec<Edit>) -> bool {
        let model_name = model_name(namespace, &tool.get("name").text());
        let Some(name) = ToolName::from_model(&model_name) else {
            edits.extend(self.clean_description(tool));
            return false;
        };
        let rule = self.judge_definition(&model_name, &name, &content_hash(&name, tool));
        let refuses = rule.refuses();
        // Of two definitions, the later one is the tool as it is now.
        self.offered.insert(model_name, rule);
        refuses
    }

    /// The provider itself connects to this server, so no call to it passes the gateway.
    fn refuses_remote(&self, server: JsonNode<'_>) -> bool {
        let name = ToolName::new(&server.text(), "*");
        let rule = self.rules().decide_server(&name.server);
        if rule.decision != Decision::Allow && self.is_new(&name.server) {
            self.log(AppAction::OFFER, &name, rule);
        }
        rule.refuses()
    }

    pub(super) fn refuses_name(&self, model_name: &str) -> bool {
        ToolName::from_model(model_name)
            .is_some_and(|it| self.rules().decide(&it, Definition::Later).refuses())
    }

    /// Claude Code lists, one a line, the tools whose definitions the model can ask for.
    fn without_names(&self, node: JsonNode<'_>) -> Option<Edit> {
        let text = Some(node.text())
            .filter(|text| text.contains("deferred tools") && text.contains("ToolSearch"))?;
        let is_refused = |line: &str| !line.contains(' ') && self.refuses_name(line.trim_end());
        let kept: String = text.split_inclusive('\n').filter(|line| !is_refused(line)).collect();
        (kept.len() < text.len()).then(|| node.set(&kept))
    }

    /// The API rejects a reference to a tool that it was not given, and text beside a reference.
    fn without_references(&self, content: JsonNode<'_>, edits: &mut Vec<Edit>) {
        let (mut own, mut refusal) = (Vec::new(), None::<&Rule>);
        let is_emptied = remove(content, &mut own, |block, _| {
            let rule = self.offered.get(&*block.get("tool_name").text()).filter(|rule| rule.refuses());
            refusal = refusal.or(rule);
            rule.is_some()
        });
        match refusal.filter(|_| is_emptied) {
            Some(Rule { name, message, .. }) => {
                let text = escape(&format!("agentsh: denied this tool (rule={name}): {message}"));
                edits.push((content.span(), format!("\"{text}\"")));
            }
            None => edits.extend(own),
        }
    }
}
