//! `mcp_rules`: which tools of MCP servers an agent's model is offered, and may call.
//!
//! These are lists, and not rules in an order. A tool has to pass every list of every file.

mod names;
mod written;

use serde::Serialize;

use self::names::Pattern;
pub use self::names::ToolName;
pub use self::written::McpSection;
use self::written::{ListKind, McpServer, OnChange, Tool};
use crate::LoadError;
use crate::load::Compiler;
use crate::rule::{Decision, Notice, Origin, Rule};
use crate::yaml::{Flag, List, Spanned, Word};

pub const PINNING_RULE: &str = "mcp-version-pinning";

/// What is known of a tool's definition.
#[derive(Debug, Clone, Copy)]
pub enum Definition<'a> {
    Hash(&'a str),
    /// The model has not been given one, so no `content_hash` is met.
    Missing,
    /// It is judged when it comes, so every `content_hash` may yet be met.
    Later,
}

#[derive(Debug)]
struct ToolPattern {
    server: Pattern,
    tool: Pattern,
    hash: Option<String>,
    line: Option<u64>,
}

impl ToolPattern {
    fn of_server(McpServer { id }: &McpServer) -> Self {
        Self { server: id.value.0.clone(), tool: Pattern::any(), hash: None, line: Some(id.line) }
    }

    fn of_tool(Tool { server, tool, content_hash }: &Tool) -> Self {
        let line = server.iter().chain(tool).next().map(|it| it.line);
        let [server, tool] =
            [server, tool].map(|it| it.as_ref().map_or_else(Pattern::any, |it| it.value.0.clone()));
        Self { server, tool, hash: content_hash.as_ref().map(|it| it.value.0.0.clone()), line }
    }

    /// Where a name can be split in several ways, an entry that allows has to spell the server out.
    fn matches(&self, name: &ToolName, definition: Definition<'_>, denies: bool) -> bool {
        let is_server =
            |server: &str| if denies { self.server.matches(server) } else { self.server.names(server) };
        let is_named = self.server.matches(&name.server) && self.tool.matches(&name.tool)
            || name.others.iter().any(|(server, tool)| is_server(server) && self.tool.matches(tool));
        is_named
            && self.hash.as_ref().is_none_or(|expected| match definition {
                Definition::Hash(hash) => hash == expected,
                Definition::Missing => false,
                Definition::Later => true,
            })
    }
}

/// It refuses the tools that are on it if it `denies`, and otherwise those that are not.
#[derive(Debug)]
struct ToolList {
    rule: Rule,
    denies: bool,
    entries: Vec<ToolPattern>,
}

/// One list, for code that has to apply it inside an agent.
#[derive(Debug, Serialize)]
pub struct ToolFilter<'a> {
    pub rule: &'a str,
    pub message: &'a str,
    pub denies: bool,
    /// Each is a regular expression for `mcp__SERVER__TOOL` in lower case, and the hash that it requires.
    pub entries: Vec<(String, Option<&'a str>)>,
}

#[derive(Debug)]
pub struct Pinning {
    /// The verdict on a definition that is not the one that was pinned.
    pub rule: Rule,
    pub trusts_first: bool,
}

#[derive(Debug)]
pub struct McpRules {
    lists: Vec<ToolList>,
    pub pinning: Option<Pinning>,
    /// The verdict on a call to an MCP tool that the model was not offered, if any file has one.
    pub unoffered: Option<Rule>,
    default: Rule,
}

impl McpRules {
    pub fn is_empty(&self) -> bool {
        self.each().next().is_none()
    }

    pub fn decide(&self, name: &ToolName, definition: Definition<'_>) -> &Rule {
        let objects = |list: &&ToolList| {
            list.entries.iter().any(|it| it.matches(name, definition, list.denies)) == list.denies
        };
        self.lists.iter().filter(objects).fold(&self.default, |verdict, list| verdict.and(&list.rule))
    }

    /// The verdict on a server whose tools cannot be seen or told apart, which passes only if all would.
    pub fn decide_server(&self, server: &str) -> &Rule {
        let objects = |list: &&ToolList| {
            let mut own = list.entries.iter().filter(|it| it.server.matches(server));
            if list.denies {
                own.next().is_some()
            } else {
                !own.any(|it| it.tool.is_any() && it.hash.is_none())
            }
        };
        let rules = self.lists.iter().filter(objects).map(|list| &list.rule);
        rules.chain(self.pinning.iter().map(|it| &it.rule)).fold(&self.default, Rule::and)
    }

    /// The lists that refuse.
    pub fn filters(&self) -> Vec<ToolFilter<'_>> {
        let mut filters = Vec::new();
        for ToolList { rule, denies, entries } in self.lists.iter().filter(|it| it.rule.refuses()) {
            let any = if *denies { "." } else { "(?:(?!__).)" };
            let expression = |it: &ToolPattern| {
                format!("^mcp__{}__{}$", it.server.expression(any), it.tool.expression("."))
            };
            let entries = entries.iter().map(|it| (expression(it), it.hash.as_deref())).collect();
            filters.push(ToolFilter { rule: &rule.name, message: &rule.message, denies: *denies, entries });
        }
        filters
    }

    /// A tool for each entry of each list.
    pub fn examples(&self) -> impl Iterator<Item = ToolName> {
        self.lists.iter().flat_map(|list| &list.entries).flat_map(Self::examples_of)
    }

    fn examples_of(entry: &ToolPattern) -> Vec<ToolName> {
        let with = |server: String| entry.tool.examples().map(move |tool| ToolName::new(&server, &tool));
        entry.server.examples().flat_map(with).take(64).collect()
    }

    pub fn each(&self) -> impl Iterator<Item = &Rule> {
        self.lists
            .iter()
            .map(|it| &it.rule)
            .chain(self.pinning.iter().map(|it| &it.rule))
            .chain(&self.unoffered)
    }

    pub(crate) fn rules_mut(&mut self) -> impl Iterator<Item = &mut Rule> {
        let pinning = self.pinning.iter_mut().map(|it| &mut it.rule);
        self.lists.iter_mut().map(|it| &mut it.rule).chain(pinning).chain(&mut self.unoffered)
    }

    pub(crate) fn compile(compiler: &mut Compiler<'_>) -> Result<Self, LoadError> {
        let default = Rule::fallback("mcp", Decision::Allow, compiler.file);
        let mut rules = Self { lists: Vec::new(), pinning: None, unoffered: None, default };
        let (context, layers) = (compiler.context, compiler.layers);
        let written = layers.iter().flat_map(|layer| {
            layer.document.mcp_rules.0.iter().map(|section| (layer.source.label.as_str(), section))
        });
        for (file, section) in context.host.mcp_sections().into_iter().chain(written) {
            if let Some((key, line)) = section.unenforced() {
                let cause = format!("this build cannot enforce the MCP key `{key}`; remove it");
                return Err(LoadError::new(file, Some(line), cause));
            }
            Adder { rules: &mut rules, notices: &mut compiler.notices, file, section }.add();
        }
        for list in rules.lists.iter().filter(|list| !list.denies) {
            let is_refused = |name: &ToolName| rules.decide(name, Definition::Later).refuses();
            let is_dead = |entry: &&ToolPattern| {
                let is_literal =
                    |name: &ToolName| entry.server.names(&name.server) && entry.tool.names(&name.tool);
                Self::examples_of(entry).iter().all(|name| is_literal(name) && is_refused(name))
            };
            for entry in list.entries.iter().filter(is_dead) {
                let place = Origin { line: entry.line, ..list.rule.origin.clone() };
                compiler
                    .notices
                    .push(Notice::warning(format!("{place}: another list refuses this MCP tool")));
            }
        }
        let has_agent = layers.iter().any(|it| it.source.built_in && it.source.label.starts_with("agent:"));
        if let Some(Rule { origin, .. }) = rules.each().last().filter(|_| !has_agent) {
            // The operator's rules are for every session, most of which have no agent.
            let routine = !layers.iter().any(|it| !it.system && it.source.label == origin.file);
            let text = format!(
                "{origin}: MCP rules hold only for an agent that `agentsh run` starts under a profile"
            );
            compiler.notices.push(Notice { routine, ..Notice::warning(text) });
        }
        Ok(rules)
    }
}

/// Adds one file's section to the rules.
struct Adder<'a> {
    rules: &'a mut McpRules,
    notices: &'a mut Vec<Notice>,
    file: &'a str,
    section: &'a McpSection,
}

fn is_set(flag: &Spanned<Word<Flag>>) -> bool {
    flag.value.0.0
}

impl Adder<'_> {
    fn rule(&self, name: &str, line: Option<u64>, message: &str) -> Rule {
        let is_enforced = self.section.enforce_policy.as_ref().is_none_or(is_set);
        let rule = Rule::built_in(name, if is_enforced { Decision::Deny } else { Decision::Audit }, message);
        Rule { origin: Origin { file: self.file.to_owned(), line, built_in: false }, ..rule }
    }

    fn warn(&mut self, line: Option<u64>, text: &str) {
        let place = Origin { file: self.file.to_owned(), line, built_in: false };
        self.notices.push(Notice::warning(format!("{place}: {text}")));
    }

    /// `noun` is `server` or `tool`.
    fn add_lists<T>(
        &mut self,
        (noun, entry): (&str, fn(&T) -> ToolPattern),
        kind: &Option<Spanned<Word<ListKind>>>,
        (allowed, denied): (&Option<Spanned<List<T>>>, &List<T>),
    ) {
        let (line, kind) = (kind.as_ref().map(|it| it.line), kind.as_ref().map(|it| it.value.0));
        let entries: Vec<ToolPattern> = allowed.iter().flat_map(|it| &it.value.0).map(entry).collect();
        if kind == Some(ListKind::None) && !denied.0.is_empty() {
            self.warn(line, &format!("`{noun}_policy` switches `denied_{noun}s` off"));
        }
        for entry in denied.0.iter().map(entry).filter(|_| kind != Some(ListKind::None)) {
            let message = format!("This MCP {noun} is in denied_{noun}s. Go on without it, or ask the user.");
            let rule = self.rule(&format!("mcp-denied-{noun}s"), entry.line, &message);
            self.rules.lists.push(ToolList { rule, denies: true, entries: vec![entry] });
        }
        if kind.map_or(allowed.is_some(), |kind| kind == ListKind::Allow) {
            let message =
                format!("This MCP {noun} is not in allowed_{noun}s. Go on without it, or ask the user.");
            let line = allowed.as_ref().map(|it| it.line).or(line);
            let rule = self.rule(&format!("mcp-allowed-{noun}s"), line, &message);
            self.rules.lists.push(ToolList { rule, denies: false, entries });
        } else if !entries.is_empty() {
            self.warn(
                line,
                &format!("`allowed_{noun}s` has no effect unless `{noun}_policy` is `allowlist`"),
            );
        }
    }

    fn add(mut self) {
        let (section, known) = (self.section, self.rules.each().count());
        let servers = (&section.allowed_servers, &section.denied_servers);
        self.add_lists(("server", ToolPattern::of_server), &section.server_policy, servers);
        self.add_lists(
            ("tool", ToolPattern::of_tool),
            &section.tool_policy,
            (&section.allowed_tools, &section.denied_tools),
        );
        if let Some(flag) = section.fail_closed.as_ref().filter(|it| is_set(it)) {
            let message = "This MCP tool was not among those that the model was offered.";
            let rule = self.rule("mcp-fail-closed", Some(flag.line), message);
            self.rules.unoffered =
                Some(self.rules.unoffered.as_ref().map_or(&rule, |it| it.and(&rule)).clone());
        }
        if let Some(written) =
            section.version_pinning.as_ref().filter(|it| it.value.enabled.is_none_or(|it| it.0.0))
        {
            let message = "This MCP tool's definition is not the one that was pinned. The user can accept it with `agentsh mcp pins trust`.";
            let mut rule = self.rule(PINNING_RULE, Some(written.line), message);
            rule.decision = match written.value.on_change.map_or(OnChange::Block, |it| it.0) {
                OnChange::Block => rule.decision,
                OnChange::Alert => Decision::Audit,
                OnChange::Allow => Decision::Allow,
            };
            let trusts_first = written.value.auto_trust_first.is_none_or(|it| it.0.0);
            self.rules.pinning = Some(match self.rules.pinning.take() {
                Some(it) => Pinning {
                    rule: it.rule.and(&rule).clone(),
                    trusts_first: trusts_first && it.trusts_first,
                },
                None => Pinning { rule, trusts_first },
            });
        }
        if let Some(flag) =
            section.enforce_policy.as_ref().filter(|it| !is_set(it) && self.rules.each().count() > known)
        {
            self.warn(Some(flag.line), "`enforce_policy` is off, so these MCP rules only log");
        }
    }
}
