//! Findings about a file, and how a compiler would print them.

use agentsh_base::text::replace_active;
use agentsh_policy::{LoadError, Origin};
use annotate_snippets::{AnnotationKind, Group, Renderer, Snippet};
use serde::Serialize;

use crate::policy::outline::{self, Outline, YamlNode};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Gravity {
    Error,
    Warning,
    Note,
}

#[derive(Debug, Serialize)]
pub struct Diagnostic {
    pub level: Gravity,
    pub code: &'static str,
    pub message: String,
    /// The first is where to look.
    pub labels: Vec<Annotation>,
    /// Operations that show it. The policy has been asked about each.
    pub examples: Vec<String>,
    pub help: Option<String>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Annotation {
    pub file: String,
    pub line: u64,
    /// From 1, in characters.
    pub column: u64,
    pub length: usize,
    /// The whole line.
    pub source: String,
    pub text: String,
}

impl Annotation {
    /// All of one line.
    fn on_line(file: &str, lines: &[String], line: u64, text: String) -> Self {
        let source = lines.get(line.saturating_sub(1) as usize).cloned().unwrap_or_default();
        let indent = source.chars().take_while(|it| matches!(it, ' ' | '-')).count();
        let length = source.trim_end().chars().count().saturating_sub(indent);
        Self { file: file.to_owned(), line, column: indent as u64 + 1, length, source, text }
    }

    pub(crate) fn at_line(file: &Outline, line: u64, text: impl Into<String>) -> Self {
        Self::on_line(&file.label, &file.lines, line, text.into())
    }

    /// A value, or a rule by its name.
    pub(crate) fn at(file: &Outline, node: &YamlNode, text: impl Into<String>) -> Self {
        let node = node.get("name").unwrap_or(node);
        let whole = Self::at_line(file, node.line, text);
        let rest: String = whole.source.chars().skip(node.column.saturating_sub(1) as usize).collect();
        let quotes = if rest.starts_with(['"', '\'']) { 2 } else { 0 };
        match node.text().filter(|text| rest[quotes / 2..].starts_with(text)) {
            Some(text) => Self { column: node.column, length: text.chars().count() + quotes, ..whole },
            None => whole,
        }
    }

    pub fn origin(&self) -> Origin {
        Origin { file: self.file.clone(), line: Some(self.line), built_in: false }
    }
}

impl Diagnostic {
    pub fn new(level: Gravity, code: &'static str, message: impl Into<String>) -> Self {
        Self { level, code, message: message.into(), labels: Vec::new(), examples: Vec::new(), help: None }
    }

    /// `text` is that of the file which the error names.
    pub fn of_error(error: &LoadError, text: &[u8]) -> Self {
        let Some(line) = error.line else { return Self::new(Gravity::Error, "invalid", error.to_string()) };
        let lines = outline::lines(text);
        let label = Annotation::on_line(&error.file, &lines, line, String::new());
        // It comes with text that is pasted from a web page, and looks like any other space.
        let help =
            lines.iter().position(|line| line.contains(":\u{a0}") || line.starts_with('\u{a0}')).map(|at| {
                format!("line {} has a no-break space (U+00A0), which YAML does not take for a space", at + 1)
            });
        Self { help, ..Self::new(Gravity::Error, "invalid", &error.cause).at(label) }
    }

    pub(crate) fn at(mut self, label: Annotation) -> Self {
        if !self.labels.contains(&label) {
            self.labels.push(label);
        }
        self
    }

    pub(crate) fn helped(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    pub fn render(&self, in_colour: bool) -> String {
        use annotate_snippets::Level as Shown;
        let level = match self.level {
            Gravity::Error => Shown::ERROR,
            Gravity::Warning => Shown::WARNING,
            Gravity::Note => Shown::NOTE,
        };
        let mut group = Group::with_title(level.primary_title(replace_active(&self.message)).id(self.code));
        let mut shown: Vec<(&str, u64)> = Vec::new();
        for label in &self.labels {
            if shown.contains(&(&label.file, label.line)) {
                continue;
            }
            let kind = if shown.is_empty() { AnnotationKind::Primary } else { AnnotationKind::Context };
            shown.push((&label.file, label.line));
            let source = replace_active(&label.source);
            let byte =
                |characters: usize| source.char_indices().nth(characters).map_or(source.len(), |(at, _)| at);
            let on_line = self.labels.iter().filter(|it| (&it.file, it.line) == (&label.file, label.line));
            let marks = on_line.map(|it| {
                let start = it.column.saturating_sub(1) as usize;
                kind.span(byte(start)..byte(start + it.length))
                    .label(Some(replace_active(&it.text)).filter(|text| !text.is_empty()))
            });
            let marks: Vec<_> = marks.collect();
            group = group.element(
                Snippet::source(source)
                    .path(replace_active(&label.file))
                    .line_start(label.line as usize)
                    .annotations(marks),
            );
        }
        let group = group.elements(self.help.iter().map(|help| Shown::HELP.message(replace_active(help))));
        if in_colour { Renderer::styled() } else { Renderer::plain() }.render(&[group])
    }
}
