//! Lays rules out as the presets are. A serialiser would give no comments and no short lists.

const WIDTH: usize = 110;

/// Quoted unless YAML is sure to read it as this very text, in a list as well.
pub fn scalar(text: &str) -> String {
    let is_port = text.parse::<u16>().is_ok_and(|port| port.to_string() == text);
    if is_port { text.to_owned() } else { crate::policy::text::scalar(text) }
}

/// `text` must be inert. It is wrapped at spaces.
pub fn comment(indent: &str, text: &str) -> String {
    wrap(text.split(' '), " ", WIDTH - 10 - indent.len())
        .iter()
        .map(|line| format!("{indent}# {line}\n"))
        .collect()
}

fn wrap<'a>(words: impl Iterator<Item = &'a str>, between: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in words {
        match lines.last_mut() {
            Some(line) if line.len() + between.len() + word.len() <= width => line.extend([between, word]),
            _ => lines.push(word.to_owned()),
        }
    }
    lines
}

pub struct YamlRule(String);

impl YamlRule {
    pub fn named(name: &str) -> Self {
        Self(format!("  - name: {}\n", scalar(name)))
    }

    pub fn because(self, reason: &str) -> Self {
        Self(comment("  ", reason) + &self.0)
    }

    pub fn word(self, key: &str, value: &str) -> Self {
        Self(format!("{}    {key}: {}\n", self.0, scalar(value)))
    }

    /// Nothing for an empty list. A long one has a line for each item, unless they are mere words.
    pub fn list(self, key: &str, items: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let items: Vec<String> = items.into_iter().map(|item| scalar(item.as_ref())).collect();
        let line = format!("    {key}: [{}]\n", items.join(", "));
        Self(
            self.0
                + &match items.as_slice() {
                    [] => String::new(),
                    _ if line.len() <= WIDTH => line,
                    _ if key == "commands" || key == "ports" => {
                        let lines = wrap(items.iter().map(String::as_str), ", ", WIDTH - 8);
                        format!("    {key}:\n      [{}]\n", lines.join(",\n       "))
                    }
                    _ => {
                        format!("    {key}:\n")
                            + &items.iter().map(|item| format!("      - {item}\n")).collect::<String>()
                    }
                },
        )
    }

    pub fn allow(self) -> Self {
        self.word("decision", "allow")
    }
}

pub fn section(title: &str, rules: Vec<YamlRule>) -> String {
    let rules: Vec<String> = rules.into_iter().map(|rule| rule.0).collect();
    if rules.is_empty() { String::new() } else { format!("\n{title}:\n{}", rules.join("\n")) }
}
