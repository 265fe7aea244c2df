//! Many path patterns merged into one tree of names, so that a look-up costs the depth of the
//! path and not the number of rules.

use agentsh_base::path::components;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::glob::Wildcard;
use crate::paths::{PathPattern, Segment};

/// How many of a node's wildcards a new one is compared with. Sharing a node changes no answer.
const MAX_COMPARED: usize = 256;

pub type States = SmallVec<[usize; 16]>;

#[derive(Debug)]
struct TrieNode<T> {
    wild: Vec<(Wildcard, usize)>,
    any_depth: Option<usize>,
    /// This node is a `**`, and stays live whatever name comes next.
    repeats: bool,
    values: SmallVec<[T; 1]>,
}

#[derive(Debug)]
pub struct PathTree<T> {
    nodes: Vec<TrieNode<T>>,
    /// A number for each literal name, so that a look-up hashes each of a path's names once.
    names: FxHashMap<Box<[u8]>, u32>,
    /// From a node and a name's number to the next node.
    literal: FxHashMap<(u32, u32), u32>,
}

impl<T> Default for PathTree<T> {
    fn default() -> Self {
        let mut tree = Self { nodes: Vec::new(), names: FxHashMap::default(), literal: FxHashMap::default() };
        tree.grow(false);
        tree
    }
}

impl<T> PathTree<T> {
    fn grow(&mut self, repeats: bool) {
        self.nodes.push(TrieNode { wild: Vec::new(), any_depth: None, repeats, values: SmallVec::new() });
    }

    pub fn insert(&mut self, segments: &[Segment], value: T) {
        let at = segments.iter().fold(0, |at, segment| self.child(at, segment));
        self.nodes[at].values.push(value);
    }

    /// Inserts, in one pass, each start of `segments` for whose length there is a `value`.
    pub fn insert_starts(&mut self, segments: &[Segment], mut value: impl FnMut(usize) -> Option<T>) {
        let mut at = 0;
        for (length, segment) in (1..).zip(segments) {
            at = self.child(at, segment);
            self.nodes[at].values.extend(value(length));
        }
    }

    /// The node that `segment` leads to from `at`, made if need be.
    fn child(&mut self, at: usize, segment: &Segment) -> usize {
        let fresh = self.nodes.len();
        let node = &mut self.nodes[at];
        let child = match segment {
            Segment::Literal(name) => {
                let count = self.names.len() as u32;
                let known = self.names.get(name.as_slice()).copied();
                let number =
                    known.unwrap_or_else(|| *self.names.entry(name.as_slice().into()).or_insert(count));
                *self.literal.entry((at as u32, number)).or_insert(fresh as u32) as usize
            }
            Segment::AnyDepth if node.repeats => at,
            Segment::AnyDepth => *node.any_depth.get_or_insert(fresh),
            Segment::Wild(wildcard) => {
                match node.wild.iter().rev().take(MAX_COMPARED).find(|(known, _)| known == wildcard) {
                    Some(&(_, child)) => child,
                    None => {
                        node.wild.push((wildcard.clone(), fresh));
                        fresh
                    }
                }
            }
        };
        if child == fresh {
            self.grow(*segment == Segment::AnyDepth);
        }
        child
    }

    /// The values of all patterns that match `path`, in no particular order.
    pub fn matches(&self, path: &[u8]) -> impl Iterator<Item = &T> + use<'_, T> {
        self.matches_beneath(self.start(), path)
    }

    fn start(&self) -> States {
        let mut live = States::new();
        self.enter(0, &mut live);
        live
    }

    /// Where a look-up stands after `folder`, for many look-ups in it.
    pub fn after(&self, folder: &[u8]) -> States {
        self.follow(self.start(), folder)
    }

    /// As [`Self::matches`], for the rest of a path.
    pub fn matches_beneath(&self, folder: States, rest: &[u8]) -> impl Iterator<Item = &T> + use<'_, T> {
        self.follow(folder, rest).into_iter().flat_map(|at| &self.nodes[at].values)
    }

    fn follow(&self, mut live: States, path: &[u8]) -> States {
        for name in components(path) {
            if live.is_empty() {
                break;
            }
            let (mut next, number) = (States::new(), self.names.get(name));
            for at in live {
                let literal = number.and_then(|&number| self.literal.get(&(at as u32, number)));
                let node = &self.nodes[at];
                let wild =
                    node.wild.iter().filter(|(wildcard, _)| wildcard.matches(name)).map(|&(_, child)| child);
                for child in
                    wild.chain(literal.map(|&child| child as usize)).chain(node.repeats.then_some(at))
                {
                    self.enter(child, &mut next);
                }
            }
            // A `**` may both stay live and be entered anew.
            next.sort_unstable();
            next.dedup();
            live = next;
        }
        live
    }

    fn enter(&self, node: usize, states: &mut States) {
        states.push(node);
        if let Some(run) = self.nodes[node].any_depth {
            states.push(run);
        }
    }
}

impl PathTree<()> {
    pub fn contains(&self, path: &[u8]) -> bool {
        self.matches(path).next().is_some()
    }
}

impl FromIterator<PathPattern> for PathTree<()> {
    fn from_iter<I: IntoIterator<Item = PathPattern>>(patterns: I) -> Self {
        let mut tree = Self::default();
        patterns.into_iter().for_each(|pattern| tree.insert(&pattern.0, ()));
        tree
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn tree(pattern: &str) -> PathTree<()> {
        let alternatives = crate::glob::expand_braces(pattern).unwrap();
        alternatives.iter().flat_map(|text| crate::paths::parse(text.as_bytes()).unwrap()).collect()
    }

    #[test]
    fn a_tree_covers_its_own_root() {
        assert!(tree("/a/**").contains(b"/a"));
        assert!(!tree("/a/**").contains(b"/ab"));
    }

    #[test]
    fn a_double_star_inside_a_name_crosses_folders() {
        assert!(tree("/a/**.pem").contains(b"/a/key.pem"));
        assert!(tree("/a/**.pem").contains(b"/a/b/c/key.pem"));
        assert!(!tree("/a/*.pem").contains(b"/a/b/key.pem"));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        // The last name is never `**`, the one place where the two are meant to differ.
        #[test]
        fn agrees_with_globset(
            pattern in r"(/(\*\*|a|b|\*|a\*|\*b|\?|\{a,bb\}|[ab]\*[ab])){0,3}/(a|\*|\*a\*b|\[ab\]|\{a,b\*\})",
            path in "(/[ab]{1,3}){1,4}",
        ) {
            let glob = globset::GlobBuilder::new(&pattern).literal_separator(true).build().unwrap();
            prop_assert_eq!(tree(&pattern).contains(path.as_bytes()), glob.compile_matcher().is_match(&path));
        }
    }
}
