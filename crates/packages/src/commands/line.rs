//! A client's arguments, sorted into options and operands so that they can be passed on with changes.

use std::collections::BTreeMap;

use agentsh_base::text::is_in;

#[derive(Debug, Clone)]
enum Argument {
    Operand {
        word: String,
        /// Where the unknown option is that it follows, and whose value it may therefore be.
        doubt: Option<usize>,
    },
    Verb(String),
    /// `words` is how it was written.
    Option {
        name: String,
        value: Option<String>,
        words: Vec<String>,
    },
    /// `--`, after which all are operands.
    Divider,
}

#[derive(Debug, Clone, Default)]
pub struct Line {
    items: Vec<Argument>,
    /// Where the unknown options are whose values the verb or the program may really be.
    pub doubts: Vec<usize>,
}

/// Which other spellings of an option a client takes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum OptionStyle {
    #[default]
    Exact,
    /// Any beginning that fits only one.
    Abbreviated,
    /// The same, after any number of dashes.
    Loose,
}

/// A client's options, arranged once, since a line may have millions of letters to look up.
pub struct Options<'a> {
    /// Whether each takes a value.
    names: BTreeMap<&'a str, bool>,
    /// The same for each ASCII letter that is one of the short ones.
    letters: [Option<bool>; 128],
    spelling: OptionStyle,
}

impl<'a> Options<'a> {
    /// One that is in both `valued` and `flags` takes a value.
    pub fn new(valued: &[&'a str], flags: &'a str, spelling: OptionStyle) -> Self {
        let valued = valued.iter().flat_map(|table| table.split_ascii_whitespace());
        let names: BTreeMap<&str, bool> =
            flags.split_ascii_whitespace().map(|it| (it, false)).chain(valued.map(|it| (it, true))).collect();
        let mut letters = [None; 128];
        for (name, &is_valued) in &names {
            if let [b'-', letter @ ..128] = *name.as_bytes() {
                letters[usize::from(letter)] = Some(is_valued);
            }
        }
        Self { names, letters, spelling }
    }

    fn letter(&self, letter: char) -> Option<bool> {
        self.letters.get(letter as usize).copied().flatten()
    }

    /// The name that the tables have for the option that is written as `word`.
    fn name_of(&self, word: &str) -> Option<&'a str> {
        let exact = |word: &str| self.names.get_key_value(word).map(|(&name, _)| name);
        let bare = word.trim_start_matches('-');
        let is_cluster = || bare.chars().all(|letter| self.letter(letter).is_some());
        let long = match self.spelling {
            OptionStyle::Abbreviated if word.starts_with("--") => word.to_owned(),
            OptionStyle::Loose if bare.len() == 1 => return exact(&format!("-{bare}")),
            OptionStyle::Loose => format!("--{bare}"),
            _ => return exact(word),
        };
        let mut longer = self.names.keys().filter(|name| name.starts_with(&long));
        let only = || longer.next().filter(|_| longer.next().is_none()).copied();
        exact(&long).or_else(|| (word.starts_with("--") || !is_cluster()).then(only).flatten())
    }

    /// The option's name, the value that is attached to it, and whether it takes one if that is known.
    fn split<'w>(&self, word: &'w str) -> (String, Option<&'w str>, Option<bool>) {
        let (written, value) = word.split_once('=').map_or((word, None), |(name, it)| (name, Some(it)));
        if let Some(name) = self.name_of(written) {
            return (name.to_owned(), value, Some(self.names[name]));
        }
        if word.starts_with("--") {
            return (written.to_owned(), value, written.starts_with("--no-").then_some(false));
        }
        // In `-qr FILE` and `-rFILE`, the letter that takes a value is the one that matters.
        match word.char_indices().skip(1).find(|&(_, letter)| self.letter(letter) == Some(true)) {
            Some((at, letter)) => {
                let attached = word[at + 1..].trim_start_matches('=');
                (format!("-{letter}"), Some(attached).filter(|it| !it.is_empty()), Some(true))
            }
            None => (word.to_owned(), None, word.chars().next_back().and_then(|last| self.letter(last))),
        }
    }
}

impl Line {
    /// An unknown option takes the next word for its value only if its place is among `guesses`.
    pub fn parse(arguments: &[String], options: &Options<'_>, guesses: &[usize]) -> Self {
        let (mut items, mut rest, mut doubt) = (Vec::new(), arguments.iter().enumerate(), None);
        while let Some((at, word)) = rest.next() {
            let earlier = doubt.take();
            if word == "--" {
                items.push(Argument::Divider);
                items.extend(
                    rest.by_ref().map(|(_, word)| Argument::Operand { word: word.clone(), doubt: None }),
                );
            } else if word.len() < 2 || !word.starts_with('-') {
                items.push(Argument::Operand { word: word.clone(), doubt: earlier });
            } else {
                let (name, attached, is_valued) = options.split(word);
                let is_open = attached.is_none() && is_valued.unwrap_or_else(|| guesses.contains(&at));
                let next = is_open.then(|| rest.next()).flatten().map(|(_, value)| value.clone());
                doubt = Some(at).filter(|_| is_valued.is_none() && attached.is_none() && !is_open);
                let words = [word.clone()].into_iter().chain(next.clone()).collect();
                items.push(Argument::Option { name, value: attached.map(str::to_owned).or(next), words });
            }
        }
        Self { items, doubts: Vec::new() }
    }

    /// Where the first operand is. What is made of it rests on its being no option's value.
    fn rely_on_operand(&mut self) -> Option<usize> {
        let at = self.items.iter().position(|item| matches!(item, Argument::Operand { .. }))?;
        if let Argument::Operand { doubt: Some(option), .. } = self.items[at] {
            self.doubts.push(option);
        }
        Some(at)
    }

    /// Makes the first operand a word of the verb.
    pub fn take_verb(&mut self) -> Option<String> {
        let word = self.operands().next()?.to_owned();
        let at = self.rely_on_operand()?;
        self.items[at] = Argument::Verb(word.clone());
        Some(word)
    }

    /// Puts another word in place of the verb's last.
    pub fn replace_verb(&mut self, word: &str) {
        if let Some(last) = self.items.iter_mut().rfind(|item| matches!(item, Argument::Verb(_))) {
            *last = Argument::Verb(word.to_owned());
        }
    }

    /// Drops what follows the first operand, which belongs to the program that it names.
    pub fn end_at_operand(&mut self) {
        if let Some(at) = self.rely_on_operand() {
            self.items.truncate(at + 1);
        }
    }

    pub fn keep_first_operand(&mut self) {
        let mut is_seen = false;
        self.rely_on_operand();
        self.items.retain(|item| {
            !matches!(item, Argument::Operand { .. }) || !std::mem::replace(&mut is_seen, true)
        });
    }

    /// Takes `true` or `false` after an option for its value, and `always` after `--color`.
    pub fn join_flag_values(&mut self) {
        self.items.dedup_by(|next, item| match (item, next) {
            (Argument::Option { name, value: value @ None, words }, Argument::Operand { word, .. })
                if is_in("true false", &*word) || (name == "--color" && word == "always") =>
            {
                *value = Some(word.clone());
                words.push(word.clone());
                true
            }
            _ => false,
        });
    }

    pub fn end_at_divider(&mut self) {
        self.items.truncate(self.items.iter().take_while(|item| !matches!(item, Argument::Divider)).count());
    }

    pub fn operands(&self) -> impl Iterator<Item = &str> {
        self.items.iter().filter_map(|item| {
            if let Argument::Operand { word, .. } = item { Some(word.as_str()) } else { None }
        })
    }

    pub fn has(&self, names: &str) -> bool {
        self.items.iter().any(|item| {
            matches!(item, Argument::Option { name, value, .. } if is_in(names, name) && value.as_deref() != Some("false"))
        })
    }

    pub fn has_only(&self, names: &str) -> bool {
        self.items.iter().all(|item| !matches!(item, Argument::Option { name, .. } if !is_in(names, name)))
    }

    pub fn values<'a>(&'a self, names: &'a str) -> impl Iterator<Item = &'a str> {
        self.items.iter().filter_map(move |item| match item {
            Argument::Option { name, value, .. } if is_in(names, name) => value.as_deref(),
            _ => None,
        })
    }

    /// These options alone, as they were written.
    pub fn only(&self, names: &str) -> Vec<String> {
        self.only_if(|name| is_in(names, name))
    }

    pub fn only_if(&self, is_kept: impl Fn(&str) -> bool) -> Vec<String> {
        let kept = self.items.iter().filter_map(|item| match item {
            Argument::Option { name, words, .. } if is_kept(name) => Some(words.clone()),
            _ => None,
        });
        kept.flatten().collect()
    }

    /// All but the verb and the `dropped` options. `added` come after the other options, so that they win.
    pub fn rewritten(&self, dropped: &str, added: &[&str]) -> Vec<String> {
        self.words(dropped, added, false)
    }

    /// The same, with the verb in its place.
    pub fn rewritten_with_verb(&self, dropped: &str, added: &[&str]) -> Vec<String> {
        self.words(dropped, added, true)
    }

    fn words(&self, dropped: &str, added: &[&str], has_verb: bool) -> Vec<String> {
        let mut added = added.iter().map(|&word| word.to_owned());
        let mut words = Vec::new();
        for item in &self.items {
            match item {
                Argument::Verb(_) if !has_verb => {}
                Argument::Operand { word, .. } | Argument::Verb(word) => words.push(word.clone()),
                Argument::Option { name, .. } if is_in(dropped, name) => {}
                Argument::Option { words: written, .. } => words.extend_from_slice(written),
                Argument::Divider => words.extend(added.by_ref().chain(["--".to_owned()])),
            }
        }
        words.extend(added);
        words
    }
}
