//! Puts values back in place of the markers in one tool call, whose text may arrive in pieces.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;

use agentsh_dlp::Unrestorable;

use super::json::{self, Json};
use super::literals::Lexer;
use super::masking::Restored;
use crate::agent::Agent;

const REFUSED: &str = "agentsh refused this call";

/// What the text is written in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    Json,
    JavaScript,
    /// The input of some other tool that takes text, such as a patch.
    Freeform,
    /// There is no call that could be made to fail.
    Text,
}

pub enum Unmasked {
    Unchanged,
    /// Stands for all that was pushed since the last time.
    Changed(String),
}

pub struct Unmasker {
    syntax: Syntax,
    text: String,
    /// How much of `text` has been settled.
    done: usize,
    lexer: Lexer,
    /// A marker could not be restored, so the call must not run.
    is_refused: bool,
}

impl Unmasker {
    pub fn new(syntax: Syntax) -> Self {
        Self { syntax, text: String::new(), done: 0, lexer: Lexer::default(), is_refused: false }
    }

    pub fn push(&mut self, piece: &str) {
        self.text.push_str(piece);
    }

    /// `None` if that has to wait for more text. The markers that are restored are added to `restored`.
    pub fn settle(
        &mut self,
        agent: &Agent,
        is_last: bool,
        restored: &mut BTreeSet<String>,
    ) -> Option<Unmasked> {
        let (secrets, start) = (&agent.config.secrets, self.done);
        let new = &self.text.as_bytes()[start..];
        if !is_last && (self.is_refused || secrets.settled(new) < new.len()) {
            return None;
        }
        let mut edits = Vec::new();
        for found in secrets.markers_in(new) {
            let at = start + found.start..start + found.end;
            if self.is_refused {
                break;
            }
            match self.spell(agent, at.clone()) {
                Ok(None) => {}
                Ok(Some(value)) => {
                    restored.insert(self.text[at].to_owned());
                    edits.push((found, value));
                }
                Err(_) if self.syntax == Syntax::Text => {}
                Err(cause) => {
                    agent.refuse_marker(&self.text[at], &cause);
                    self.is_refused = true;
                }
            }
        }
        if self.is_refused {
            return is_last.then(|| Unmasked::Changed(self.spoilt()));
        }
        self.done = self.text.len();
        if edits.is_empty() {
            return Some(Unmasked::Unchanged);
        }
        let changed = json::apply(&self.text.as_bytes()[start..], edits);
        Some(Unmasked::Changed(String::from_utf8_lossy(&changed).into_owned()))
    }

    /// The value of the marker `at` this range, as it must be written there. `None` if it stands for itself.
    fn spell(&mut self, agent: &Agent, at: Range<usize>) -> Result<Option<String>, Unrestorable> {
        let (secrets, marker) = (&agent.config.secrets, &self.text[at.clone()]);
        secrets.check_ids(marker.as_bytes())?;
        let Cow::Owned(value) = secrets.restore(marker)? else { return Ok(None) };
        let unquotable = || Unrestorable::Unquotable(marker.to_owned());
        let literal = match self.syntax {
            Syntax::Json | Syntax::JavaScript => match self.lexer.literal_at(&self.text, at.start) {
                None if !value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)) => {
                    return Err(unquotable());
                }
                literal => literal,
            },
            Syntax::Freeform | Syntax::Text => None,
        };
        let before =
            || literal.as_ref().map_or(Cow::Borrowed(&self.text[..at.start]), |it| it.decoded().into());
        let mut spelling = value.clone();
        if literal.as_ref().is_some_and(|literal| literal.is_script) {
            let before = before();
            let skipped = secrets.restore_in_shell(before.as_bytes())?.len();
            let script = [&before, marker].concat();
            let script = secrets.restore_in_shell(script.as_bytes())?;
            spelling = String::from_utf8_lossy(script.get(skipped..).ok_or_else(unquotable)?).into_owned();
        }
        if spelling.contains('\n')
            && let Some(sign) = sign_in_patch(&before())
        {
            spelling = spelling.replace('\n', &format!("\n{sign}"));
        }
        if let (Syntax::JavaScript, Some(literal)) = (self.syntax, &literal) {
            spelling = literal.in_javascript(&spelling);
        }
        for spelling in [&value, &spelling] {
            let is_plain = *spelling == value;
            agent.remember(Restored { spelling: spelling.clone(), marker: marker.to_owned(), is_plain });
        }
        Ok(Some(if self.syntax == Syntax::Json { json::escape(&spelling) } else { spelling }))
    }

    /// The rest of the text, with an end that makes the agent reject the call. The beginning has gone out
    /// already, so each argument is given a second time, as an empty array. A parser either keeps the later
    /// value or rejects the repetition.
    fn spoilt(&self) -> String {
        let rest = &self.text[self.done..];
        if self.syntax != Syntax::Json {
            return format!("{rest}\n) {REFUSED}");
        }
        match (Json::parse(self.text.as_bytes()), rest.trim_end().strip_suffix('}')) {
            (Ok(json), Some(open)) => {
                let keys = json.root().members().map(|(key, _)| format!(",{}:[]", &self.text[key.span()]));
                format!("{open}{},\"agentsh\":\"{REFUSED}\"}}", keys.collect::<String>())
            }
            _ => rest.to_owned(),
        }
    }
}

/// In the format of `apply_patch`, each line of a value needs the sign of the line that it begins on.
fn sign_in_patch(before: &str) -> Option<char> {
    let patch = before.rsplit_once("*** Begin Patch")?.1;
    let sign = patch.rsplit_once('\n')?.1.chars().next()?;
    (!patch.contains("\n*** End Patch") && "+- ".contains(sign)).then_some(sign)
}
