//! One session's secrets: the values that it must not see, and those that were masked on their way
//! to a reader and may come back.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::known::KnownValues;
use crate::markers::{MarkerValue, Markers, Unrestorable, kind_of};
use crate::redactor::{Redactor, Scope};
use crate::shell::Script;
use crate::stream::Stream;

/// A redactor that learns values as a session goes on.
#[derive(derive_more::Debug)]
#[debug("Secrets")] // Leaves out the values.
pub struct Secrets {
    known: Arc<Mutex<KnownValues>>,
    markers: Arc<Markers>,
    redactor: Mutex<Arc<Redactor>>,
}

/// A text with its secrets masked.
#[derive(Debug)]
pub struct Masked<'a> {
    /// Borrowed exactly when there were none.
    pub text: Cow<'a, str>,
    /// How many there were of each kind.
    pub found: BTreeMap<String, u64>,
}

impl Secrets {
    pub fn new(redactor: Redactor) -> Self {
        Self {
            known: Arc::default(),
            markers: Arc::new(Markers::new(redactor.config().mode)),
            redactor: Mutex::new(Arc::new(redactor)),
        }
    }

    /// The same session's secrets under the rules of another scope. The two share their known values
    /// and their markers.
    #[must_use]
    pub fn in_scope(&self, scope: Scope) -> Self {
        Self {
            known: Arc::clone(&self.known),
            markers: Arc::clone(&self.markers),
            redactor: Mutex::new(Arc::new(Redactor::new(self.redactor.lock().config(), scope))),
        }
    }

    /// Masks `value` from now on, as `[REDACTED:name]`, unless it is too ordinary or there is no room.
    pub fn learn(&self, name: &str, value: &[u8]) {
        if !self.redactor.lock().is_off() {
            self.known.lock().add(name, value, false);
        }
    }

    /// The same for a value that is surely a credential, whatever its name and shape suggest.
    pub fn learn_credential(&self, name: &str, value: &[u8]) {
        if !self.redactor.lock().is_off() {
            self.known.lock().add(name, value, true);
        }
    }

    /// A redactor for the values learned so far. Its markers have no ids and are never restored, which
    /// suits the audit log and our own messages.
    pub fn current(&self) -> Arc<Redactor> {
        let (known, mut redactor) = (self.known.lock(), self.redactor.lock());
        if redactor.known_count() != known.spellings().len() {
            *redactor = Arc::new(redactor.knowing(known.spellings().to_vec()));
        }
        Arc::clone(&redactor)
    }

    /// Masks a command's output, with markers that can be restored.
    pub fn stream(&self) -> Stream {
        Stream::with_markers(self.current(), Arc::clone(&self.markers))
    }

    /// Masks a whole text that the session has written or read, with markers that can be restored.
    pub fn mask<'a>(&self, text: &'a str) -> Masked<'a> {
        let mut found = BTreeMap::new();
        let count = |kind: &str| *found.entry(kind.to_owned()).or_default() += 1;
        let masked = self.current().mask(text.as_bytes(), Some(&self.markers), count);
        Masked { text: as_text(text, masked), found }
    }

    /// Puts the values back in place of this session's markers. The result is borrowed exactly when
    /// there were none. A marker without an id is ordinary text.
    pub fn restore<'a>(&self, text: &'a str) -> Result<Cow<'a, str>, Unrestorable> {
        Ok(as_text(text, self.restore_bytes(text.as_bytes())?))
    }

    pub fn restore_bytes<'a>(&self, text: &'a [u8]) -> Result<Cow<'a, [u8]>, Unrestorable> {
        self.replace_markers(text, |_, value| Some(value.to_vec()))
    }

    /// The same for a shell script. Each value is quoted for the place where its marker stands.
    pub fn restore_in_shell<'a>(&self, text: &'a [u8]) -> Result<Cow<'a, [u8]>, Unrestorable> {
        let mut script = Script::new(text);
        self.replace_markers(text, |position, value| script.quote(position, value))
    }

    /// Fails if `text` has the beginning of one of this session's markers without its id, as when a
    /// model has copied only half of it.
    pub fn check_ids(&self, text: &[u8]) -> Result<(), Unrestorable> {
        let mut without_id =
            self.markers.find(text).filter(|found| !found.has_id).map(|found| &text[found.at]);
        match without_id.find(|marker| matches!(self.markers.entry(marker), Some(MarkerValue::Beginning))) {
            Some(marker) => Err(Unrestorable::WithoutId(String::from_utf8_lossy(marker).into_owned())),
            None => Ok(()),
        }
    }

    /// For text that arrives in pieces: how much of it can be restored now. The rest may be the
    /// beginning of a marker, and must wait for the next piece or the end. It is cut between characters.
    pub fn settled(&self, text: &[u8]) -> usize {
        self.markers.unfinished(text)
    }

    /// Where the markers are, with or without an id, for a caller that has its own way of quoting values.
    pub fn markers_in(&self, text: &[u8]) -> Vec<Range<usize>> {
        self.markers.find(text).map(|found| found.at).collect()
    }

    fn replace_markers<'a>(
        &self,
        text: &'a [u8],
        mut spell: impl FnMut(usize, &[u8]) -> Option<Vec<u8>>,
    ) -> Result<Cow<'a, [u8]>, Unrestorable> {
        let (mut output, mut done) = (Vec::new(), 0);
        let redactor = LazyCell::new(|| self.current());
        for found in self.markers.find(text).filter(|found| found.has_id) {
            let marker = &text[found.at.clone()];
            let name = || String::from_utf8_lossy(marker).into_owned();
            let value = match self.markers.entry(marker) {
                Some(MarkerValue::Literal) => continue,
                Some(MarkerValue::Value(value)) if !self.is_known(&redactor, &value) => value,
                Some(_) => return Err(Unrestorable::Withheld(name())),
                None => return Err(Unrestorable::Unknown(name())),
            };
            output.extend_from_slice(&text[done..found.at.start]);
            let spelt = spell(found.at.start, &value).ok_or_else(|| Unrestorable::Unquotable(name()))?;
            output.extend_from_slice(&spelt);
            done = found.at.end;
            // The script goes to the log with the value as it is quoted there.
            for form in [&value[..], &spelt] {
                if !redactor.findings(form).iter().any(|finding| finding.at == (0..form.len())) {
                    self.known.lock().add_restored(kind_of(marker), form);
                }
            }
        }
        if done == 0 {
            return Ok(Cow::Borrowed(text));
        }
        output.extend_from_slice(&text[done..]);
        Ok(Cow::Owned(output))
    }

    /// Whether a masked value holds a known one, which may have been learned since, or is the secret
    /// part of one, such as the password of a hidden URL. Being just any part of one does not count,
    /// since the answer would let a known value be guessed byte by byte.
    fn is_known(&self, redactor: &Redactor, value: &[u8]) -> bool {
        redactor.findings(value).iter().any(|finding| finding.is_known)
            || self
                .known
                .lock()
                .containing(value)
                .any(|whole| redactor.findings(whole).into_iter().any(|finding| whole[finding.at] == *value))
    }
}

fn as_text<'a>(original: &'a str, changed: Cow<'_, [u8]>) -> Cow<'a, str> {
    match changed {
        Cow::Borrowed(_) => Cow::Borrowed(original),
        // A custom pattern may have matched half a character.
        Cow::Owned(bytes) => Cow::Owned(String::from_utf8_lossy(&bytes).into_owned()),
    }
}
