//! Tells names that imitate popular ones.
//!
//! Each list in `names/` has the names worth imitating, best known first. After an empty line come
//! the established packages that merely resemble one of them.

use std::collections::{HashMap, HashSet};
use std::sync::OnceLock;

use agentsh_policy::packages::Ecosystem;

const LISTS: [&str; 3] =
    [include_str!("../names/npm.txt"), include_str!("../names/pypi.txt"), include_str!("../names/cargo.txt")];
/// So many names at the head of a list count in the other ecosystems too, and for slighter resemblances.
const BEST_KNOWN: usize = 200;
/// A name this long is not hit by chance.
const LONG_NAME: usize = 10;
const KEYBOARD: [&str; 3] = ["qwertyuiop", "asdfghjkl", "zxcvbnm"];
/// Spellings that sound or look alike, each with the one that stands for both.
const SPELLINGS: [(&str, &str); 12] = [
    ("our", "or"),
    ("ise", "ize"),
    ("isa", "iza"),
    ("yse", "yze"),
    ("grey", "gray"),
    ("centre", "center"),
    ("licence", "license"),
    ("logue", "log"),
    ("python3", "python"),
    ("ph", "f"),
    ("rn", "m"),
    ("vv", "w"),
];

struct Imitated<'a> {
    name: &'a str,
    /// As it is compared.
    plain: String,
}

pub struct Popular<'a> {
    ecosystem: Ecosystem,
    targets: Vec<Imitated<'a>>,
    established: HashSet<String>,
    /// Only their owners can publish in these.
    scopes: HashSet<&'a str>,
    /// These give a rank.
    by_outline: HashMap<String, usize>,
    by_words: HashMap<String, usize>,
    by_length: HashMap<usize, Vec<usize>>,
}

/// The popular name that this one imitates.
pub fn imitated(ecosystem: Ecosystem, name: &str) -> Option<&'static str> {
    static LOADED: OnceLock<[Popular<'static>; 3]> = OnceLock::new();
    // The others' lists are needed too, so all are loaded at once.
    imitated_among(
        LOADED.get_or_init(|| Ecosystem::ALL.map(|it| Popular::new(it, LISTS[it as usize]))),
        ecosystem,
        name,
    )
}

/// Whether it is among the best known names, and so no secret.
pub(crate) fn is_established(ecosystem: Ecosystem, name: &str) -> bool {
    LISTS[ecosystem as usize].lines().any(|listed| listed == name)
}

/// The names that are guarded, best known first.
pub fn guarded(ecosystem: Ecosystem) -> impl Iterator<Item = &'static str> {
    LISTS[ecosystem as usize].lines().take_while(|line| !line.is_empty())
}

pub fn imitated_among<'a>(lists: &[Popular<'a>; 3], ecosystem: Ecosystem, name: &str) -> Option<&'a str> {
    let (own, name) = (&lists[ecosystem as usize], ecosystem.normalize(name));
    if own.established.contains(&name) || scope(&name).is_some_and(|scope| own.scopes.contains(scope)) {
        return None;
    }
    own.resembled(&name, true).or_else(|| {
        // A port or a binding is rightly named after its original.
        let others = || lists.iter().filter(|list| list.ecosystem != ecosystem && scope(&name).is_none());
        let is_original = others().any(|list| list.established.contains(&list.ecosystem.normalize(&name)));
        others().filter(|_| !is_original).find_map(|list| list.resembled(&name, false))
    })
}

fn scope(name: &str) -> Option<&str> {
    Some(name.strip_prefix('@')?.split_once('/')?.0)
}

fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(['-', '_', '.', '/', '@']).filter(|word| !word.is_empty())
}

/// What is left of a name without its separators and the choices of its spelling.
fn outline(name: &str) -> String {
    let mut outline = words(name).collect::<String>().replace('I', "l").to_ascii_lowercase();
    for (one, other) in SPELLINGS {
        if outline.contains(one) {
            outline = outline.replace(one, other);
        }
    }
    outline.replace('1', "l").replace('0', "o")
}

fn sorted_words(name: &str) -> String {
    let mut words: Vec<&str> = words(name).collect();
    // `a-to-b` is not `b-to-a`.
    if !words.contains(&"to") {
        words.sort_unstable();
    }
    words.join("-")
}

fn are_neighbours(one: u8, other: u8) -> bool {
    let place = |key: u8| {
        KEYBOARD.iter().enumerate().find_map(|(row, keys)| Some((row, keys.find(char::from(key))?)))
    };
    let (Some(one), Some(other)) = (place(one), place(other)) else { return false };
    let (upper, lower) = (one.min(other), one.max(other));
    match lower.0 - upper.0 {
        0 => lower.1 - upper.1 == 1,
        1 => upper.1 == lower.1 || upper.1 == lower.1 + 1,
        _ => false,
    }
}

/// Whether `name` is `target` with one slip. The shorter the word that it is in, the likelier it is
/// that the result is simply another word, so the fewer kinds of slip count.
fn is_slip(name: &[u8], target: &[u8], is_best_known: bool) -> bool {
    let start = name.iter().zip(target).take_while(|(one, other)| one == other).count();
    let end = name[start..]
        .iter()
        .rev()
        .zip(target[start..].iter().rev())
        .take_while(|(one, other)| one == other)
        .count();
    let (typed, meant) = (&name[start..name.len() - end], &target[start..target.len() - end]);
    // A number tells one package from its relatives, as in `sha2` and `sha3`.
    if typed.len().max(meant.len()) > 2 || !typed.iter().chain(meant).all(u8::is_ascii_alphabetic) {
        return false;
    }
    let before = target[..start].iter().rev().take_while(|it| it.is_ascii_alphanumeric()).count();
    let word = before + target[start..].iter().take_while(|it| it.is_ascii_alphanumeric()).count();
    let repeats = |letter: &u8| start > 0 && target[start - 1] == *letter;
    let is_vowel = |letter: &u8| b"aeiouy".contains(letter);
    let shortest = match (typed, meant) {
        ([first, second], [one, other]) if (first, second) == (other, one) => 4,
        ([letter], []) | ([], [letter]) if repeats(letter) => 4,
        ([_, _, ..], _) | (_, [_, _, ..]) | ([], []) => return false,
        // A letter in front is how names are coined, as with `preact` and `ujson`.
        _ if before == 0 => 8,
        ([], [_]) => 5,
        ([one], [other]) if are_neighbours(*one, *other) || (is_vowel(one) && is_vowel(other)) => 5,
        _ => 6,
    };
    target.len() >= 5
        && word + usize::from(is_best_known) + usize::from(target.len() >= LONG_NAME) >= shortest
}

impl<'a> Popular<'a> {
    pub fn new(ecosystem: Ecosystem, list: &'a str) -> Self {
        let names = list.lines().take_while(|line| !line.is_empty());
        let targets: Vec<_> = names.map(|name| Imitated { name, plain: ecosystem.normalize(name) }).collect();
        let (mut by_outline, mut by_words, mut by_length) =
            (HashMap::new(), HashMap::new(), HashMap::<_, Vec<_>>::new());
        for (rank, target) in targets.iter().enumerate() {
            by_outline.entry(outline(&target.plain)).or_insert(rank);
            by_words.entry(sorted_words(&target.plain)).or_insert(rank);
            by_length.entry(target.plain.len()).or_default().push(rank);
        }
        let established = list.lines().map(|name| ecosystem.normalize(name)).collect();
        Self {
            ecosystem,
            targets,
            established,
            scopes: list.lines().filter_map(scope).collect(),
            by_outline,
            by_words,
            by_length,
        }
    }

    /// A name from another ecosystem is held only against the best known, and may differ in its separators.
    fn resembled(&self, name: &str, is_own: bool) -> Option<&'a str> {
        let counts = |&rank: &usize| is_own || (rank < BEST_KNOWN && self.targets[rank].plain.len() >= 7);
        let letters = |name| words(name).collect::<String>();
        let respelt = self.by_outline.get(&outline(name)).copied().filter(|&rank| {
            let target = &self.targets[rank].plain;
            letters(target).len() >= 5 && (is_own || letters(target) != letters(name))
        });
        let reordered =
            || self.by_words.get(&sorted_words(name)).copied().filter(|_| is_own && scope(name).is_none());
        let mistyped = || {
            let lengths = name.len().saturating_sub(1)..=name.len() + 1;
            let near = lengths
                .filter_map(|length| self.by_length.get(&length))
                .flat_map(|it| it.iter().copied().filter(counts));
            near.filter(|&rank| {
                is_slip(name.as_bytes(), self.targets[rank].plain.as_bytes(), is_own && rank < BEST_KNOWN)
            })
            .min()
        };
        respelt.filter(counts).or_else(reordered).or_else(mistyped).map(|rank| self.targets[rank].name)
    }
}
