//! Every secret here is made up at run time, from a seed.

mod chunking;
mod command_lines;
mod config;
mod detectors;
mod fakes;
mod known;
mod markers;
mod spellings;

use std::sync::Arc;

use agentsh_dlp::{DlpConfig, Redactor, Scope, Stream};

fn load(yaml: &str) -> Result<DlpConfig, String> {
    agentsh_policy::yaml::parse("dlp.yml", yaml.as_bytes()).map_err(|error| error.to_string())
}

fn configured(yaml: &str, scope: Scope) -> Arc<Redactor> {
    Arc::new(Redactor::new(&load(yaml).expect("the config loads"), scope))
}

fn standard() -> Arc<Redactor> {
    Arc::new(Redactor::new(&DlpConfig::default(), Scope::Output))
}

/// What a stream shows of `text` before it ends.
fn shown(stream: &mut Stream, text: &str) -> String {
    let mut output = Vec::new();
    stream.push(text.as_bytes(), &mut output);
    String::from_utf8_lossy(&output).into_owned()
}

fn released(stream: &mut Stream) -> String {
    let mut output = Vec::new();
    stream.release(&mut output);
    String::from_utf8_lossy(&output).into_owned()
}
