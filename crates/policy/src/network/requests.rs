//! `methods` and `paths`. Servers differ in how they read a path, so a rule that allows has to match
//! every reading of it, and a rule that refuses only one.

use std::str::FromStr;

use crate::glob::{Wildcard, escape, expand_braces};
use crate::load::Compiler;
use crate::rule::Rule;
use crate::yaml::Words;
use crate::{ValueError, allowance};

/// How many layers of percent-encoding a chain of servers is taken to remove.
const MAX_DECODINGS: usize = 3;

/// What a connection carries.
#[derive(Debug, Clone, Copy)]
pub enum Traffic<'a> {
    /// Not known yet. If the verdict asks for inspection, each request is judged in its turn.
    Unread,
    Request(&'a Request<'a>),
    /// Not HTTP.
    Opaque,
}

#[derive(Debug)]
pub struct Request<'a> {
    /// The method, and any that a header puts in its place.
    pub methods: Vec<&'a str>,
    /// Without its query.
    pub path: &'a str,
    /// The service at whose URL it arrived, if it was not sent to the host itself.
    pub service: Option<&'a str>,
}

type Segments = Vec<Vec<u8>>;

impl Request<'_> {
    /// `path` without `.`, `..` and empty names. This is what is judged, so it is what must be sent.
    pub fn normalize(path: &str) -> String {
        let mut names = Vec::new();
        let mut is_folder = true;
        for name in path.split('/') {
            let decoded = percent_decode(name.as_bytes());
            is_folder = matches!(decoded.as_slice(), b"" | b"." | b"..");
            if decoded == b".." {
                names.pop();
            } else if !is_folder {
                names.push(name);
            }
        }
        format!("/{}{}", names.join("/"), if is_folder && !names.is_empty() { "/" } else { "" })
    }

    /// The path as strict and as lax servers read it. `None` if there is no telling where it leads.
    pub(crate) fn readings(&self) -> Option<Vec<Segments>> {
        fn names(path: &[u8], separators: &[u8], read: impl Fn(&[u8]) -> Vec<u8>) -> Segments {
            path.split(|byte| separators.contains(byte)).map(read).filter(|name| !name.is_empty()).collect()
        }
        let without_parameters =
            |name: &[u8]| name.split(|&byte| byte == b';').next().unwrap_or_default().to_vec();
        let mut path = Self::normalize(self.path).into_bytes();
        let mut readings = vec![names(&path, b"/", percent_decode)];
        for _ in 0..=MAX_DECODINGS {
            readings.push(names(&path, b"/", |name| percent_decode(&without_parameters(name))));
            let decoded = percent_decode(&path);
            readings.push(names(&decoded, b"/", <[u8]>::to_vec));
            readings.push(names(&decoded, b"/\\", without_parameters));
            if decoded == path {
                let is_odd = |name: &Vec<u8>| {
                    matches!(name.trim_ascii(), b"." | b"..") || name.iter().any(u8::is_ascii_control)
                };
                readings.dedup();
                return (!readings.iter().flatten().any(is_odd)).then_some(readings);
            }
            path = decoded;
        }
        None
    }
}

/// A `%` that starts no escape stands for itself.
pub fn percent_decode(text: &[u8]) -> Vec<u8> {
    percent_encoding::percent_decode(text).collect()
}

#[derive(Debug, Clone)]
pub(crate) struct Method(String);

crate::scalars!(Method, PathGlob);

impl FromStr for Method {
    type Err = ValueError;

    fn from_str(word: &str) -> Result<Self, ValueError> {
        let is_word = !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-');
        if is_word || word == "*" {
            return Ok(Self(word.to_owned()));
        }
        Err(ValueError::malformed(word, "an HTTP method such as GET"))
    }
}

/// One name of a path, or with `None` any number of them.
type GlobStep = Option<Wildcard>;

#[derive(Debug, Clone)]
pub(crate) struct PathGlob {
    exact: Vec<Vec<GlobStep>>,
    /// In lower case.
    folded: Vec<Vec<GlobStep>>,
}

impl FromStr for PathGlob {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let alternatives = |text: &str| -> Result<Vec<Vec<GlobStep>>, ValueError> {
            let step = |name: &str| match name {
                "**" => Ok(None),
                "." | ".." => Err("requests are judged without `.` and `..`".into()),
                _ if name.contains("**") => Err("`**` must stand alone between slashes".into()),
                _ if name.contains('%') => Err("write it without percent-encoding".into()),
                _ if name.contains('?') => Err("the query is not part of the path".into()),
                _ => Wildcard::parse(name.as_bytes()).map(Some),
            };
            let steps = |path: &String| match path.as_str() {
                "*" => Ok(vec![None]),
                _ if !path.starts_with('/') && !path.starts_with("**") => {
                    Err("it must start with `/`".into())
                }
                _ => path.split('/').filter(|name| !name.is_empty()).map(step).collect(),
            };
            expand_braces(text)?.iter().map(steps).collect()
        };
        let error = &ValueError::within("path", text);
        Ok(Self {
            exact: alternatives(text).map_err(error)?,
            folded: alternatives(&text.to_ascii_lowercase()).map_err(error)?,
        })
    }
}

impl PathGlob {
    fn everything() -> Self {
        Self { exact: vec![vec![None]], folded: vec![vec![None]] }
    }

    fn put_beneath(&mut self, folder: &str) {
        for (alternatives, folder) in
            [(&mut self.exact, folder.to_owned()), (&mut self.folded, folder.to_ascii_lowercase())]
        {
            let names = folder.split('/').filter(|name| !name.is_empty());
            let steps = names.map(|name| Wildcard::parse(&escape(&percent_decode(name.as_bytes()))).ok());
            // Only the allowance can fail a step, and then the policy does not load.
            for alternative in alternatives.iter_mut().take_while(|_| allowance::check().is_ok()) {
                alternative.splice(..0, steps.clone());
            }
        }
    }
}

fn walks(steps: &[GlobStep], names: &Segments) -> bool {
    // Which numbers of names the steps so far can have taken.
    let mut reached = vec![false; names.len() + 1];
    reached[0] = true;
    for step in steps {
        let Some(wildcard) = step else {
            let first = reached.iter().position(|&it| it).unwrap_or(reached.len());
            reached[first..].fill(true);
            continue;
        };
        for (index, name) in names.iter().enumerate().rev() {
            reached[index + 1] = reached[index] && wildcard.matches(name);
        }
        reached[0] = false;
    }
    reached[names.len()]
}

/// The default covers every request.
#[derive(Debug, Default)]
pub(super) struct RequestFilter {
    methods: Option<Vec<Method>>,
    paths: Option<Vec<PathGlob>>,
}

impl RequestFilter {
    pub fn compile(
        compiler: &mut Compiler<'_>,
        rule: &Rule,
        methods: &Option<Words<Method>>,
        paths: &Option<Words<PathGlob>>,
    ) -> Self {
        let methods = compiler.selector(rule, "methods", methods);
        Self {
            methods: methods.filter(|methods| !methods.iter().any(|method| method.0 == "*")),
            paths: compiler.selector(rule, "paths", paths),
        }
    }

    /// The same filter, for paths that are written from `folder` on.
    pub fn beneath(mut self, folder: &str) -> Self {
        let paths = self.paths.get_or_insert_with(|| vec![PathGlob::everything()]);
        paths.iter_mut().for_each(|path| path.put_beneath(folder));
        self
    }

    /// Before a request is read, a rule that allows some opens the connection, and one that refuses
    /// only some leaves it open.
    pub fn covers(&self, traffic: Traffic<'_>, refuses: bool) -> bool {
        match traffic {
            Traffic::Request(request) => {
                self.covers_method(request, refuses) && self.covers_path(request, refuses)
            }
            Traffic::Unread | Traffic::Opaque => !refuses || (self.methods.is_none() && self.paths.is_none()),
        }
    }

    fn covers_method(&self, request: &Request<'_>, refuses: bool) -> bool {
        let Some(listed) = &self.methods else { return true };
        let is_listed = |method: &&str| listed.iter().any(|it| it.0.eq_ignore_ascii_case(method));
        if refuses { request.methods.iter().any(is_listed) } else { request.methods.iter().all(is_listed) }
    }

    fn covers_path(&self, request: &Request<'_>, refuses: bool) -> bool {
        let Some(globs) = &self.paths else { return true };
        let Some(mut readings) = request.readings() else { return refuses };
        if refuses {
            // Many servers ignore case.
            readings.iter_mut().flatten().for_each(|name| name.make_ascii_lowercase());
            readings
                .iter()
                .any(|names| globs.iter().flat_map(|it| &it.folded).any(|steps| walks(steps, names)))
        } else {
            readings
                .iter()
                .all(|names| globs.iter().flat_map(|it| &it.exact).any(|steps| walks(steps, names)))
        }
    }
}
