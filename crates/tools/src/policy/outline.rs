//! A YAML file as plain data, with the place of each value.

use std::fmt;

use agentsh_policy::yaml::{
    Spanned, {self},
};
use agentsh_policy::{LoadError, Source};
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

pub struct Outline {
    pub label: String,
    pub built_in: bool,
    pub lines: Vec<String>,
    pub root: YamlNode,
}

#[derive(Debug)]
pub struct YamlNode {
    pub line: u64,
    pub column: u64,
    pub content: NodeValue,
}

#[derive(Debug, PartialEq)]
pub enum NodeValue {
    Nothing,
    Text(String),
    List(Vec<YamlNode>),
    Map(Vec<(String, YamlNode)>),
}

/// Two nodes are equal if they say the same, wherever they stand.
impl PartialEq for YamlNode {
    fn eq(&self, other: &Self) -> bool {
        self.content == other.content
    }
}

/// The lines of a file, or none if it is not text.
pub fn lines(bytes: &[u8]) -> Vec<String> {
    let text = yaml::decode("", bytes).unwrap_or_else(|_| agentsh_base::text::lossy(bytes));
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").split(['\n', '\r']).map(str::to_owned).collect()
}

impl Outline {
    pub fn of(source: &Source) -> Result<Self, LoadError> {
        Ok(Self {
            root: yaml::parse(&source.label, &source.text)?,
            label: source.label.clone(),
            built_in: source.built_in,
            lines: lines(&source.text),
        })
    }
}

impl YamlNode {
    pub fn pairs(&self) -> &[(String, YamlNode)] {
        if let NodeValue::Map(pairs) = &self.content { pairs } else { &[] }
    }

    pub fn get(&self, key: &str) -> Option<&YamlNode> {
        self.pairs().iter().find(|(known, _)| known == key).map(|(_, value)| value)
    }

    pub fn text(&self) -> Option<&str> {
        if let NodeValue::Text(text) = &self.content { Some(text) } else { None }
    }

    pub fn word(&self, key: &str) -> Option<&str> {
        self.get(key)?.text()
    }

    /// What `key` lists. A lone value stands for a list of one.
    pub fn items(&self, key: &str) -> &[YamlNode] {
        match self.get(key) {
            None | Some(YamlNode { content: NodeValue::Nothing, .. }) => &[],
            Some(YamlNode { content: NodeValue::List(items), .. }) => items,
            Some(lone) => std::slice::from_ref(lone),
        }
    }

    pub fn words<'a>(&'a self, key: &str) -> impl Iterator<Item = (&'a YamlNode, &'a str)> + use<'a> {
        self.items(key).iter().filter_map(|item| Some((item, item.text()?)))
    }
}

impl<'de> Deserialize<'de> for YamlNode {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value, line, column } = Spanned::deserialize(deserializer)?;
        Ok(Self { line, column, content: value })
    }
}

impl<'de> Deserialize<'de> for NodeValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Anything)
    }
}

struct Anything;

macro_rules! as_text {
    ($($visit:ident: $type:ty),*) => {$(
        fn $visit<E: Error>(self, value: $type) -> Result<NodeValue, E> {
            Ok(NodeValue::Text(value.to_string()))
        }
    )*};
}

impl<'de> Visitor<'de> for Anything {
    type Value = NodeValue;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    as_text!(visit_str: &str, visit_bool: bool, visit_u64: u64, visit_i64: i64, visit_f64: f64);

    fn visit_unit<E: Error>(self) -> Result<NodeValue, E> {
        Ok(NodeValue::Nothing)
    }

    fn visit_none<E: Error>(self) -> Result<NodeValue, E> {
        Ok(NodeValue::Nothing)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<NodeValue, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(NodeValue::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<NodeValue, A::Error> {
        // `metadata` is free, and its keys need not be text.
        let name = |key| if let NodeValue::Text(name) = key { name } else { String::new() };
        let pairs = std::iter::from_fn(|| map.next_entry().transpose());
        pairs
            .map(|pair| pair.map(|(key, value)| (name(key), value)))
            .collect::<Result<_, _>>()
            .map(NodeValue::Map)
    }
}
