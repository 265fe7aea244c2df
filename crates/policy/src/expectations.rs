//! The `tests` section: what a policy's author expects of it. A session only checks its spelling.

use crate::rule::Decision;
use crate::yaml::{Count, Spanned, Word, Words};

crate::yaml::mappings! {
    pub struct Expectation {
        pub name: Option<Spanned<String>>,
        read: Words<String>,
        write: Words<String>,
        create: Words<String>,
        delete: Words<String>,
        exec: Words<String>,
        connect: Words<String>,
        request: Words<String>,
        push: Words<String>,
        mcp: Words<String>,
        pub expect: Spanned<Word<Decision>>,
        /// The name of the rule that is to decide.
        pub rule: Option<String>,
        /// The path of the program that touches the files.
        pub program: Option<String>,
        pub depth: Option<Word<Count>>,
    }
}

impl Expectation {
    /// Each operation's key, and its target as written.
    pub fn operations(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let lists = [
            ("read", &self.read),
            ("write", &self.write),
            ("create", &self.create),
            ("delete", &self.delete),
            ("exec", &self.exec),
            ("connect", &self.connect),
            ("request", &self.request),
            ("push", &self.push),
            ("mcp", &self.mcp),
        ];
        lists
            .into_iter()
            .flat_map(|(key, targets)| targets.values().map(move |target| (key, target.as_str())))
    }

    pub fn line(&self) -> u64 {
        self.name.as_ref().map_or(self.expect.line, |name| name.line)
    }
}
