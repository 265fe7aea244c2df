//! JSON Schemas for editors. They are derived from the types that files are read into, and this
//! module describes the few of those that read YAML by hand.

use std::borrow::Cow;
use std::fmt::Display;
use std::str::FromStr;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::Value;

use crate::document::Document;
use crate::yaml::{Either, Ignored, List, Spanned, Word};

/// A type that a [`Word`] can hold.
pub trait Scalar: FromStr<Err: Display> {
    /// All the words that it takes, or none if it takes free text.
    fn keywords() -> Vec<&'static str> {
        Vec::new()
    }

    /// What its text has to match, if it has no keywords.
    const PATTERN: &str = "";
}

/// Declares types that are read from free text.
#[macro_export]
macro_rules! scalars {
    ($($type:ty),*) => { $(impl $crate::schema::Scalar for $type {})* };
}

/// Declares a type that is read from a table of keywords, in any letter case.
#[macro_export]
macro_rules! keywords {
    ($type:ty, $what:literal, $table:expr $(, $wrap:expr)? $(,)?) => {
        impl std::str::FromStr for $type {
            type Err = $crate::ValueError;

            fn from_str(word: &str) -> std::result::Result<Self, Self::Err> {
                $crate::yaml::keyword($what, word, &$table)$(.map($wrap))?
            }
        }

        impl $crate::schema::Scalar for $type {
            fn keywords() -> Vec<&'static str> {
                $table.map(|(word, _)| word).to_vec()
            }
        }
    };
}

scalars!(String, f32, std::net::IpAddr, std::path::PathBuf, http::HeaderName);

macro_rules! describe {
    ($([$($generics:tt)*] $type:ty => |$generator:pat_param| $schema:expr;)*) => {$(
        impl<$($generics)*> JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                std::any::type_name::<Self>().into()
            }

            fn json_schema($generator: &mut SchemaGenerator) -> Schema {
                $schema
            }
        }
    )*};
}

describe! {
    [] Ignored => |_| json_schema!({});
    [T: Scalar] Word<T> => |_| word(&T::keywords(), T::PATTERN);
    [T: JsonSchema] Spanned<T> => |generator| generator.subschema_for::<T>();
    [T: JsonSchema] List<T> => |generator| list(generator.subschema_for::<T>());
    [S: JsonSchema, L: JsonSchema] Either<S, L> => |generator| {
        json_schema!({ "anyOf": [generator.subschema_for::<S>(), generator.subschema_for::<L>()] })
    };
}

/// The list is for completion. The pattern takes any letter case, as the parser does.
fn word(keywords: &[&str], pattern: &str) -> Schema {
    let either = |letter: char| match letter {
        _ if letter.is_ascii_alphabetic() => {
            format!("[{}{}]", letter.to_ascii_lowercase(), letter.to_ascii_uppercase())
        }
        _ => regex::escape(&letter.to_string()).replace("\\-", "-"),
    };
    let any_case: Vec<String> = keywords.iter().map(|word| word.chars().map(either).collect()).collect();
    let mut schema = json_schema!({ "type": ["string", "number", "boolean"] });
    if !keywords.is_empty() {
        let pattern = format!("^({})$", any_case.join("|"));
        schema.insert("anyOf".into(), serde_json::json!([{ "enum": keywords }, { "pattern": pattern }]));
    } else if !pattern.is_empty() {
        schema.insert("pattern".into(), pattern.into());
    }
    schema
}

/// With `if`, an editor names the fault in an entry, where `anyOf` would blame the whole list.
fn list(entry: Schema) -> Schema {
    json_schema!({ "if": { "type": ["array", "null"] }, "then": { "items": entry }, "else": entry })
}

/// With `expands`, a `$NAME` may stand for any word.
pub fn of<T: JsonSchema>(title: &str, expands: bool) -> Value {
    let adjust = move |schema: &mut Schema| {
        // A key that is present may have nothing after its colon. The doc comments are for programmers.
        schema.remove("description");
        if schema.get("type").is_some_and(|kind| kind == "object") {
            schema.insert("type".into(), serde_json::json!(["object", "null"]));
        }
        // YAML may read as a number what the parser takes as text.
        if schema.get("type").is_some_and(|kind| kind == "string" || kind[0] == "string" && kind[1] == "null")
        {
            schema.insert("type".into(), serde_json::json!(["string", "number", "boolean", "null"]));
        }
        if let Some(Value::String(pattern)) = schema.get_mut("pattern").filter(|_| expands) {
            pattern.push_str("|\\$");
        }
        // `Option` is an `anyOf`, which would hide the key that is at fault.
        if let Some([some, none]) = schema.get("anyOf").and_then(|it| Some(it.as_array()?.as_slice()))
            && none["type"] == "null"
        {
            *schema = json_schema!({ "if": none, "else": some });
        }
    };
    let generator = SchemaSettings::draft07().with_transform(RecursiveTransform(adjust)).into_generator();
    let mut schema = generator.into_root_schema_for::<T>().to_value();
    schema["title"] = title.into();
    schema
}

pub fn of_policies() -> Value {
    of::<Document>("agentsh policy", false)
}
