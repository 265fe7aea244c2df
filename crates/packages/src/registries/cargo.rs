//! Cargo's indexes and their download hosts. Stable cargo has no command that prints them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use agentsh_base::http;
use serde::Deserialize;
use toml::{Table, Value};

use super::Endpoint;
use super::machine::{DEADLINE, Machine};

/// Cargo's name for its default source in a config file.
const DEFAULT_SOURCE: &str = "crates-io";
/// Ends a loop of `replace-with`.
const MAX_REPLACEMENTS: usize = 16;

pub fn ask(machine: &Machine, cargo: &Path, urls: &mut Vec<String>) -> io::Result<()> {
    let home = machine.folder("CARGO_HOME").or_else(|| Some(machine.folder("HOME")?.join(".cargo")));
    let config = home.as_deref().map(read_config).transpose()?.unwrap_or_default();
    let setting = |table: &str, name: &str, key: &str| config.get(table)?.get(name)?.get(key)?.as_str();

    let mut source = DEFAULT_SOURCE;
    for _ in 0..MAX_REPLACEMENTS {
        source = setting("source", source, "replace-with").unwrap_or(source);
    }
    let mut indexes = match source {
        DEFAULT_SOURCE => vec![built_in_index(machine, cargo)?],
        _ => setting("source", source, "registry").map(str::to_owned).into_iter().collect(),
    };
    let named = config.get("registries").and_then(Value::as_table).into_iter().flat_map(Table::values);
    indexes.extend(named.filter_map(|registry| registry.get("index")?.as_str()).map(str::to_owned));
    let is_index = |name: &str| name.starts_with("CARGO_REGISTRIES_") && name.ends_with("_INDEX");
    indexes.extend(machine.variables().filter(|(name, _)| is_index(name)).map(|(_, url)| url.to_owned()));

    let mut outcome = Ok(());
    for index in indexes {
        urls.push(index.clone());
        let (Some(base), Some(endpoint)) = (index.strip_prefix("sparse+"), Endpoint::from_url(&index)) else {
            continue;
        };
        // The index is asked first, because a session that builds can write to cargo's copy.
        match fetch_download_url(base) {
            Ok(url) => urls.push(url),
            Err(cause) => {
                let cached = home.as_deref().and_then(|home| cached_download_url(home, &endpoint));
                let needs_token = matches!(cause, ureq::Error::StatusCode(401 | 403));
                if !(needs_token && cached.is_some()) {
                    outcome =
                        Err(io::Error::other(format!("cannot fetch config.json from {endpoint}: {cause}")));
                }
                urls.extend(cached.filter(|_| needs_token));
            }
        }
    }
    outcome
}

fn read_config(home: &Path) -> io::Result<Table> {
    // Cargo prefers the name without an extension when both exist.
    let Some(file) =
        ["config", "config.toml"].map(|name| home.join(name)).into_iter().find(|file| file.is_file())
    else {
        return Ok(Table::new());
    };
    // The parser's message quotes the line, which may hold a token.
    fs::read_to_string(&file)?
        .parse()
        .map_err(|_| io::Error::other(format!("{} is not valid TOML", file.display())))
}

/// The one sparse index whose URL is compiled into cargo.
fn built_in_index(machine: &Machine, cargo: &Path) -> io::Result<String> {
    const CHUNK: u64 = 1 << 20;
    const OVERLAP: usize = 512;
    // What `PATH` finds is usually rustup's proxy, which holds no such URL.
    let real = machine.find(&["rustup"]).and_then(|rustup| machine.run(&rustup, &["which", "cargo"]).ok());
    let program = real.map_or_else(|| cargo.to_owned(), |path| PathBuf::from(path.trim()));
    let pattern =
        regex::bytes::Regex::new(r"sparse\+https?://[a-z0-9.-]+(:[0-9]+)?/").map_err(io::Error::other)?;
    let (mut file, mut window) = (File::open(&program)?, Vec::new());
    while file.by_ref().take(CHUNK).read_to_end(&mut window)? > 0 {
        if let Some(found) = pattern.find(&window) {
            return Ok(String::from_utf8_lossy(found.as_bytes()).into_owned());
        }
        window.drain(..window.len().saturating_sub(OVERLAP));
    }
    Err(io::Error::other(format!("{} holds no default index", program.display())))
}

/// An index's `config.json`.
#[derive(Deserialize)]
struct IndexConfig {
    dl: String,
}

fn fetch_download_url(index: &str) -> Result<String, ureq::Error> {
    let url = format!("{}/config.json", index.trim_end_matches('/'));
    let text = http::client(DEADLINE).get(url).call()?.body_mut().read_to_vec()?;
    Ok(serde_json::from_slice::<IndexConfig>(&text).map_err(io::Error::from)?.dl)
}

/// Cargo keeps each index in a folder named `<host>-<hash>`.
fn cached_download_url(home: &Path, index: &Endpoint) -> Option<String> {
    fs::read_dir(home.join("registry/index")).ok()?.flatten().find_map(|folder| {
        folder.file_name().to_str()?.rsplit_once('-').filter(|&(host, _)| host == index.host)?;
        let file = Some(folder.path().join("config.json")).filter(|file| file.is_file())?;
        let text = io::BufReader::new(File::open(file).ok()?.take(1 << 20));
        serde_json::from_reader(text).ok().map(|config: IndexConfig| config.dl)
    })
}
