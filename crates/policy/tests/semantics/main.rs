//! The meaning of a policy, asked through the public interface on an imagined host.
#![allow(clippy::unwrap_used)]

mod changes;
mod commands;
mod environment;
mod files;
mod input_limits;
mod loading;
mod network;
mod presets;
mod sdk;
mod secret_files;

use agentsh_policy::files::{Anyone, Ops};
use agentsh_policy::{Context, LoadError, Platform, Policy, Protected, Source};

/// Its workspace is /srv/app, its user's home is /home/u, and /bin links to /usr/bin.
struct Imagined<'a>(&'a [(&'a str, &'a str)]);

impl Platform for Imagined<'_> {
    fn find(&self, name: &str, _: &Source) -> Result<Source, agentsh_policy::ValueError> {
        let file = self.0.iter().find(|(known, _)| *known == name).map(|(name, body)| source(name, body));
        file.or_else(|| agentsh_policy::presets::find(name))
            .ok_or_else(|| agentsh_policy::ValueError::unknown("policy", name, &[]))
    }

    fn resolve(&self, path: &[u8]) -> Vec<u8> {
        if path == b"/bin" || path.starts_with(b"/bin/") { [b"/usr", path].concat() } else { path.to_vec() }
    }

    fn exists(&self, path: &[u8]) -> bool {
        !path.starts_with(b"/missing") && !path.ends_with(b"/agentsh-fetch")
    }

    fn variable(&self, name: &str) -> Option<Vec<u8>> {
        match name {
            "DATA" => Some(b"/da*ta".to_vec()),
            agentsh_policy::commands::OWN_PROGRAM => Some(b"/own/agentsh".to_vec()),
            _ => None,
        }
    }
}

/// `body` starts on line 3.
fn source(name: &str, body: &str) -> Source {
    let text = format!("version: 1\nname: {name}\n{body}");
    Source { label: format!("/policies/{name}.yml"), text: text.into_bytes().into(), built_in: false }
}

fn context<'a>(host: &'a Imagined<'a>, system: &[&str]) -> Context<'a> {
    Context {
        workspace: b"/srv/app".to_vec(),
        homes: vec![b"/home/u".to_vec(), b"/var/account".to_vec()],
        protected: Protected {
            read_only: vec![b"/tmp/agentsh".to_vec()],
            hidden: vec![b"/tmp/state".to_vec()],
        },
        system: system.iter().map(|body| source("system", body)).collect(),
        host,
    }
}

fn compile(main: Source, others: &[(&str, &str)], system: &[&str]) -> Result<Policy, LoadError> {
    Policy::compile(main, &context(&Imagined(others), system))
}

fn policy(body: &str) -> Policy {
    compile(source("main", body), &[], &[]).unwrap()
}

fn error(body: &str) -> String {
    compile(source("main", body), &[], &[]).unwrap_err().to_string()
}

fn file_rule<'a>(policy: &'a Policy, op: Ops, path: &str) -> &'a str {
    &policy.files.decide(path.as_bytes(), op, &Anyone).name
}

fn may(policy: &Policy, op: Ops, path: &str) -> bool {
    policy.files.decide(path.as_bytes(), op, &Anyone).permits()
}

fn words(line: &str) -> Vec<Vec<u8>> {
    line.split(' ').filter(|word| !word.is_empty()).map(|word| word.as_bytes().to_vec()).collect()
}
