//! JSON Schemas, drawn from the very parser that reads the files.
//!
//! At each place in a document the parser is offered a value of each kind. What it takes gives the
//! type, and its complaints list the keys, the required keys and the keywords. So a schema follows the
//! Rust types with no annotation on them, and no second copy of them in the binary.

use agentsh_policy::LoadError;
use serde_json::{Map, Value, json};

/// No key and no keyword is like it.
const ODD: &str = "~~~~~~~~~~";
/// A key that follows the value on trial. A complaint about it means that the value was taken.
const END: &str = "~end~";
const MAX_DEPTH: usize = 16;
const SAMPLES: [&str; 6] = ["x", "1", "1s", "127.0.0.1", "https://x.test", "/x"];
/// If one of these is taken where a complaint does not list it, then the list is not the whole story.
const UNLISTED: [&str; 4] = ["1", "@all", "aws_kms", "*"];

pub type Parser = fn(&str, &[u8]) -> Result<(), LoadError>;

#[derive(Clone)]
enum Step {
    /// The flag says that its mapping refuses unknown keys.
    Key(String, bool),
    Item,
}

struct Explorer {
    parse: Parser,
    /// `$NAME` may stand for any scalar.
    expands: bool,
    definitions: Map<String, Value>,
}

/// A schema, and some JSON that fits it.
struct Form {
    schema: Map<String, Value>,
    sample: String,
}

fn listed(complaint: &str) -> Option<Vec<&str>> {
    Some(complaint.split_once("expected one of: ")?.1.split(", ").collect())
}

fn in_any_case(word: &str) -> String {
    let either = |letter: char| match letter {
        _ if letter.is_ascii_alphabetic() => {
            format!("[{}{}]", letter.to_ascii_lowercase(), letter.to_ascii_uppercase())
        }
        '*' | '.' | '+' => format!("\\{letter}"),
        _ => letter.to_string(),
    };
    word.chars().map(either).collect()
}

fn then(path: &[Step], step: Step) -> Vec<Step> {
    [path, &[step]].concat()
}

impl Explorer {
    fn complaint(&self, path: &[Step], value: &str) -> Option<String> {
        let document = path.iter().rfold(value.to_owned(), |inner, step| match step {
            Step::Key(key, true) => format!("{{\"{key}\": {inner}, \"{END}\": 0}}"),
            Step::Key(key, false) => format!("{{\"{key}\": {inner}}}"),
            Step::Item => format!("[{inner}]"),
        });
        (self.parse)("", document.as_bytes())
            .err()
            .map(|error| error.cause)
            .filter(|cause| !cause.contains(END))
    }

    fn takes(&self, path: &[Step], value: &str) -> bool {
        self.complaint(path, value).is_none()
    }

    fn takes_word(&self, path: &[Step], word: &str) -> bool {
        self.takes(path, &format!("\"{word}\""))
    }

    fn define(&mut self, name: String, schema: Value) -> Value {
        let known =
            self.definitions.iter().find(|(_, known)| **known == schema).map(|(name, _)| name.clone());
        let name = known.unwrap_or_else(|| {
            self.definitions.insert(name.clone(), schema);
            name
        });
        json!([{ "$ref": format!("#/definitions/{name}") }])
    }

    fn explore(&mut self, path: &[Step]) -> Form {
        if path.len() > MAX_DEPTH || self.takes(path, &format!("[[{{\"{ODD}\": [[]]}}]]")) {
            return Form { schema: Map::new(), sample: "null".to_owned() };
        }
        let keys = path
            .iter()
            .filter_map(|step| if let Step::Key(key, _) = step { Some(key.as_str()) } else { None });
        let name = keys.collect::<Vec<_>>().join(".");
        let (mut types, mut schema, mut sample) = (Vec::new(), Map::new(), None);
        let item = self.takes(path, "[]").then(|| self.explore(&then(path, Step::Item)));
        if let Some(mapping) = self.mapping(path) {
            types.push("object");
            sample = Some(mapping.sample);
            // A rule is described once, for its list and for when it stands alone.
            if item.is_some() || matches!(path.last(), Some(Step::Item)) {
                schema.insert("allOf".to_owned(), self.define(name.clone(), mapping.schema.into()));
            } else {
                schema.extend(mapping.schema);
            }
        }
        let lists_words = item
            .as_ref()
            .and_then(|it| it.schema.get("type")?.as_array())
            .is_some_and(|it| it.contains(&"string".into()));
        let word = SAMPLES.into_iter().find(|word| self.takes_word(path, word));
        let complaint = self.complaint(path, &format!("\"{ODD}\"")).unwrap_or_default();
        let keywords = listed(&complaint)
            .map(|words| words.into_iter().filter(|it| self.takes_word(path, it)).collect::<Vec<_>>());
        if word.is_some() || keywords.is_some() || lists_words || (types.is_empty() && item.is_none()) {
            types.push("string");
            sample = keywords
                .iter()
                .flatten()
                .copied()
                .chain(word)
                .next()
                .map(|word| format!("\"{word}\""))
                .or(sample);
            if let Some(words) = self.words(path, keywords, &complaint) {
                schema.insert("anyOf".to_owned(), self.define(format!("{name}.word"), words));
            }
        }
        if self.takes(path, "1.5") {
            types.push("number");
        } else if ["0", "1"].iter().any(|number| self.takes(path, number)) {
            types.push("integer");
            schema.extend((!self.takes(path, "-1")).then(|| ("minimum".to_owned(), 0.into())));
            schema.extend((!self.takes(path, "1")).then(|| ("maximum".to_owned(), 0.into())));
        }
        types.extend(
            [("boolean", "true"), ("null", "null")]
                .into_iter()
                .filter(|it| self.takes(path, it.1))
                .map(|it| it.0),
        );
        if let Some(item) = item {
            types.push("array");
            schema.insert("items".to_owned(), item.schema.into());
            sample = Some("[]".to_owned());
        }
        schema.insert("type".to_owned(), types.into());
        Form { schema, sample: sample.unwrap_or_else(|| "null".to_owned()) }
    }

    /// What a string has to look like, as far as that can be told.
    fn words(&self, path: &[Step], keywords: Option<Vec<&str>>, complaint: &str) -> Option<Value> {
        let pattern = |whole: String| if self.expands { format!("{whole}|\\$") } else { whole };
        let Some(mut keywords) = keywords else {
            let known =
                [("a whole number", r"^\s*\+?[0-9]+\s*$"), ("a duration", r"^\s*(0|[0-9].*[^0-9\s])\s*$")];
            let (_, whole) = known.into_iter().find(|(what, _)| complaint.contains(what))?;
            return Some(json!({ "pattern": pattern(whole.to_owned()) }));
        };
        if UNLISTED.iter().any(|word| !keywords.contains(word) && self.takes_word(path, word)) {
            return Some(json!({ "examples": keywords }));
        }
        keywords.extend(Some("auto").filter(|word| !keywords.contains(word) && self.takes_word(path, word)));
        // The list is for completion. The pattern takes any letter case, as the parser does.
        let any_case: Vec<String> = keywords.iter().map(|word| in_any_case(word)).collect();
        Some(
            json!({ "anyOf": [{ "enum": keywords }, { "pattern": pattern(format!("^({})$", any_case.join("|"))) }] }),
        )
    }

    fn mapping(&mut self, path: &[Step]) -> Option<Form> {
        let complaint = self.complaint(path, &format!("{{\"{ODD}\": [[]]}}"));
        let keys = complaint.as_deref().filter(|it| it.starts_with("unknown key")).and_then(listed);
        let missing = |complaint: String| {
            Some(complaint.split_once("missing field `")?.1.split_once('`')?.0.to_owned())
        };
        if keys.is_none() && self.complaint(path, "{}").is_some_and(|it| missing(it).is_none()) {
            return None;
        }
        let key = |name: &str| then(path, Step::Key(name.to_owned(), keys.is_some()));
        let mut forms: Vec<(String, Form)> =
            keys.iter().flatten().map(|&name| (name.to_owned(), self.explore(&key(name)))).collect();
        let (mut required, mut pairs) = (Vec::new(), Vec::new());
        while let Some(name) = self.complaint(path, &format!("{{{}}}", pairs.join(", "))).and_then(missing) {
            if required.contains(&name) {
                break;
            }
            if keys.is_none() {
                forms.push((name.clone(), self.explore(&key(&name))));
            }
            let form = forms.iter().find(|(known, _)| *known == name)?;
            pairs.push(format!("\"{name}\": {}", form.1.sample));
            required.push(name);
        }
        let others = match complaint {
            _ if keys.is_some() => false.into(),
            Some(_) if required.is_empty() => {
                self.explore(&then(path, Step::Key("x".to_owned(), false))).schema.into()
            }
            _ => Value::from(true),
        };
        let properties: Map<_, _> =
            forms.into_iter().map(|(name, form)| (name, form.schema.into())).collect();
        let mut schema = Map::from_iter([("additionalProperties".to_owned(), others)]);
        schema.extend((!properties.is_empty()).then(|| ("properties".to_owned(), properties.into())));
        schema.extend((!required.is_empty()).then(|| ("required".to_owned(), required.into())));
        Some(Form { schema, sample: format!("{{{}}}", pairs.join(", ")) })
    }
}

fn draw(title: &str, parse: Parser, expands: bool) -> Value {
    let mut explorer = Explorer { parse, expands, definitions: Map::new() };
    let mut schema = Value::from(explorer.explore(&[]).schema);
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = title.into();
    schema["definitions"] = explorer.definitions.into();
    schema
}

pub fn of_policies() -> Value {
    let parse = agentsh_policy::check_syntax;
    let mut schema = draw("agentsh policy", parse, false);
    // Sections that this build cannot enforce parse, and are then refused unless they are empty.
    for (key, described) in schema["properties"].as_object_mut().into_iter().flatten() {
        let filled = format!("{{version: 1, name: x, {key}: [x]}}");
        if *described == json!({}) && parse("", filled.as_bytes()).is_err() {
            *described = json!({ "type": ["array", "null"], "maxItems": 0, "description": "This build cannot enforce it." });
        }
    }
    schema
}

pub fn of_configs(parse: Parser) -> Value {
    draw("agentsh config", parse, true)
}
