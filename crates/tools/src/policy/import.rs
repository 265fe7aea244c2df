//! `policy import`: a policy of Microsoft's Agent Governance Toolkit, as one of ours.

use agentsh_base::text::replace_active;
use agentsh_policy::network::{Authority, Host};
use agentsh_policy::{LoadError, Source};

use crate::policy::diagnostic::{Annotation, Diagnostic, Gravity};
use crate::policy::outline::{NodeValue, Outline, YamlNode};
use crate::policy::text::{list, literal, scalar};

const KEYS: [&str; 5] = ["defaults", "rules", "network_allowlist", "tool_allowlist", "sandbox_mounts"];
const ABOUT_TOOLS: &str =
    "agentsh sees programs, files and hosts, and not a model's tool calls or the text of its code";
const METADATA_RULE: &str = "{name: deny-cloud-metadata, cidrs: [169.254.0.0/16, 100.100.100.200, \"fd00:ec2::254\"], decision: deny}";
const ABOUT_MODELS: &str = "agentsh does not see a model's requests";

pub struct Imported {
    pub policy: String,
    /// One for each part that has no equivalent here.
    pub left_out: Vec<Diagnostic>,
}

#[derive(Default)]
struct Parts {
    limits: Vec<String>,
    network_is_open: bool,
    network: Vec<String>,
    files: Vec<String>,
    left_out: Vec<Diagnostic>,
}

struct Importer<'a> {
    file: &'a Outline,
    parts: Parts,
}

impl Importer<'_> {
    fn leave(&mut self, node: &YamlNode, what: &str, why: &str) {
        let diagnostic =
            Diagnostic::new(Gravity::Warning, "no-equivalent", format!("{what} has no equivalent here"));
        self.parts.left_out.push(diagnostic.at(Annotation::at(self.file, node, "")).helped(why));
    }

    fn error(&self, node: &YamlNode, cause: String) -> LoadError {
        LoadError::new(&self.file.label, Some(node.line), cause)
    }

    /// `node` times `unit`, rounded up.
    fn amount(&self, key: &str, node: &YamlNode, unit: f64) -> Result<u32, LoadError> {
        let number = node.text().and_then(|text| text.trim().parse::<f64>().ok());
        // 1.1 times 100 is a hair above 110.
        let amount =
            number.filter(|&number| number > 0.0).map(|number| (number * unit - 1e-6).ceil().max(1.0));
        let amount = amount.filter(|&amount| amount <= f64::from(u32::MAX)).map(|amount| amount as u32);
        amount.ok_or_else(|| {
            self.error(node, format!("`defaults.{key}` must be a number above 0, such as 2 or 0.5"))
        })
    }

    fn mapping<'n>(
        &self,
        key: &str,
        node: &'n YamlNode,
    ) -> Result<impl Iterator<Item = &'n (String, YamlNode)> + use<'n>, LoadError> {
        match node.content {
            NodeValue::Map(_) | NodeValue::Nothing => {
                Ok(node.pairs().iter().filter(|(_, value)| value.content != NodeValue::Nothing))
            }
            _ => Err(self.error(node, format!("`{key}` must be a mapping"))),
        }
    }

    fn defaults(&mut self, defaults: &YamlNode) -> Result<(), LoadError> {
        for (key, node) in self.mapping("defaults", defaults)? {
            let word = node.text().unwrap_or_default().trim().to_ascii_lowercase();
            match (key.as_str(), word.as_str()) {
                ("max_cpu", _) => {
                    self.parts.limits.push(format!("cpu_quota_percent: {}", self.amount(key, node, 100.0)?))
                }
                ("max_memory_mb", _) => {
                    self.parts.limits.push(format!("max_memory_mb: {}", self.amount(key, node, 1.0)?))
                }
                ("timeout_seconds", _) => {
                    self.parts.limits.push(format!("command_timeout: {}s", self.amount(key, node, 1.0)?))
                }
                ("network_default", "allow" | "deny") => self.parts.network_is_open = word == "allow",
                ("network_default", _) => {
                    return Err(
                        self.error(node, "`defaults.network_default` must be `allow` or `deny`".to_owned())
                    );
                }
                ("action", "allow") => {}
                ("action", _) => self.leave(node, "`defaults.action`", ABOUT_TOOLS),
                ("max_tokens" | "max_tool_calls" | "confidence_threshold", _) => {
                    self.leave(node, &format!("`defaults.{key}`"), ABOUT_MODELS);
                }
                _ => self.leave(node, &format!("`defaults.{key}`"), "check its spelling"),
            }
        }
        Ok(())
    }

    fn host(&mut self, node: &YamlNode) {
        let text = node.text().unwrap_or_default().trim();
        let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
        let (wild, rest) = rest.strip_prefix("*.").map_or(("", rest), |rest| ("*.", rest));
        let usual_port =
            [("http", 80), ("https", 443)].into_iter().find(|it| scheme.eq_ignore_ascii_case(it.0));
        let selectors = match rest.strip_suffix('/').unwrap_or(rest).parse() {
            _ if text == "*" => "domains: [\"*\"]".to_owned(),
            _ if text.parse::<ipnet::IpNet>().is_ok() => format!("cidrs: {}", list([text])),
            Ok(Authority { host, port }) if wild.is_empty() || matches!(host, Host::Name(_)) => {
                let ports = port
                    .or(usual_port.map(|it| it.1))
                    .map(|port| format!(", ports: [{port}]"))
                    .unwrap_or_default();
                match host {
                    Host::Name(name) => format!("domains: {}{ports}", list([format!("{wild}{name}")])),
                    Host::Address(address) => format!("cidrs: {}{ports}", list([address.to_string()])),
                }
            }
            _ => {
                return self.leave(
                    node,
                    "this entry of `network_allowlist`",
                    "it is not a host, so it allows nothing",
                );
            }
        };
        let name = format!("allowlist-{}", self.parts.network.len() + 1);
        self.parts.network.push(format!("{{name: {name}, {selectors}, decision: allow}}"));
    }

    fn mounts(&mut self, mounts: &YamlNode) -> Result<(), LoadError> {
        for (key, node) in self.mapping("sandbox_mounts", mounts)? {
            let folder =
                node.text().filter(|path| path.starts_with('/') && !path.split('/').any(|name| name == ".."));
            let paths = folder.map(|folder| list([format!("{}/**", literal(folder.trim_end_matches('/')))]));
            match (key.as_str(), paths) {
                ("input_dir", Some(paths)) => self.parts.files.push(format!(
                    "{{name: input-is-read-only, paths: {paths}, operations: [write, create, delete], decision: deny}}"
                )),
                ("output_dir", Some(paths)) => self.parts.files.push(format!(
                    "{{name: allow-output, paths: {paths}, except: [\"**/.git/**\"], operations: [write, create, delete], decision: allow}}"
                )),
                _ => self.leave(node, &format!("`sandbox_mounts.{key}`"), "only an absolute `input_dir` or `output_dir` has one"),
            }
        }
        Ok(())
    }
}

pub fn import(source: &Source) -> Result<Imported, LoadError> {
    let file = Outline::of(source)?;
    let (root, mut importer) = (&file.root, Importer { file: &file, parts: Parts::default() });
    let is_ours = root.pairs().iter().any(|(key, _)| key == "extends" || key.ends_with("_rules"));
    if is_ours || !KEYS.iter().any(|key| root.get(key).is_some()) {
        let cause =
            format!("this is not an Agent Governance Toolkit policy, which has some of: {}", KEYS.join(", "));
        return Err(LoadError::new(&file.label, None, cause));
    }
    for (key, node) in root.pairs() {
        match key.as_str() {
            "name" | "version" | "description" => {}
            "defaults" => importer.defaults(node)?,
            "sandbox_mounts" => importer.mounts(node)?,
            "network_allowlist" => root.items(key).iter().for_each(|entry| importer.host(entry)),
            _ if root.items(key).is_empty() => {}
            "tool_allowlist" => importer.leave(node, "`tool_allowlist`", ABOUT_TOOLS),
            "rules" => {
                for (index, rule) in root.items(key).iter().enumerate() {
                    let name = rule.word("name").map_or_else(|| format!("rules[{index}]"), str::to_owned);
                    let field = rule.get("condition").and_then(|it| it.word("field"));
                    let on = field.map(|field| format!(", on `{field}`,")).unwrap_or_default();
                    importer.leave(rule, &format!("rule `{name}`{on}"), ABOUT_TOOLS);
                }
            }
            _ => importer.leave(node, &format!("`{key}`"), "it is not about limits, hosts or folders"),
        }
    }
    Ok(write(root, importer.parts))
}

fn write(root: &YamlNode, Parts { limits, network_is_open, network, files, left_out }: Parts) -> Imported {
    let mut policy = "# Converted from an Agent Governance Toolkit policy.\n".to_owned();
    for part in &left_out {
        policy += &format!("# Not enforced: {}.\n", replace_active(&part.message));
    }
    policy += &format!("version: 1\nname: {}\n", scalar(root.word("name").unwrap_or("imported")));
    policy.extend(root.word("description").map(|text| format!("description: {}\n", scalar(text))));
    policy += "# The toolkit's sandbox is a machine of its own. Here, these keep the user's secrets and files safe.\n";
    policy += "extends: [parts/guards, parts/workspace, parts/scratch]\n";
    policy += &format!(
        "defaults:\n  command: allow\n  network: {}\n",
        if network_is_open { "allow" } else { "deny" }
    );
    let network = [METADATA_RULE.to_owned()].into_iter().chain(network).collect();
    for (section, dash, lines) in
        [("resource_limits", "", limits), ("network_rules", "- ", network), ("file_rules", "- ", files)]
    {
        policy.extend((!lines.is_empty()).then(|| format!("\n{section}:\n")));
        policy.extend(lines.iter().map(|line| format!("  {dash}{line}\n")));
    }
    Imported { policy, left_out }
}
