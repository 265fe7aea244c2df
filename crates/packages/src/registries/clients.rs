//! The question to put to each ecosystem's client. Even default hosts come from the client.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use super::machine::Machine;
use super::{cargo, downloads, maven};

pub enum ClientStatus {
    Answered,
    NotInstalled,
}

impl ClientStatus {
    fn having(urls: &[String]) -> Self {
        if urls.is_empty() { Self::NotInstalled } else { Self::Answered }
    }
}

/// Adds the URLs that a client uses. What it has added before a failure is still right.
type Discover = fn(&Machine, &Path, &mut Vec<String>) -> io::Result<()>;

pub fn ask(machine: &Machine, ecosystem: &str, urls: &mut Vec<String>) -> io::Result<ClientStatus> {
    let (names, question): (&[&str], Discover) = match ecosystem {
        "npm" => (&["npm"], npm),
        "pypi" => (&["pip", "pip3"], pip),
        "cargo" => (&["cargo"], cargo::ask),
        "go" => (&["go"], go),
        "maven" => (&["mvn"], maven::ask),
        "rubygems" => (&["gem"], gem),
        "apt" => (&["apt-get"], apt),
        "conda" => (&["conda", "mamba", "micromamba"], conda),
        "gradle" => return downloads::gradle(machine, urls).map(|()| ClientStatus::having(urls)),
        "toolchains" => return downloads::toolchains(machine, urls).map(|()| ClientStatus::having(urls)),
        _ => return Ok(ClientStatus::NotInstalled),
    };
    let Some(program) = machine.find(names) else { return Ok(ClientStatus::NotInstalled) };
    question(machine, &program, urls)?;
    // Recording an answer that was not understood would shut the ecosystem out for good.
    if super::Endpoint::from_urls(urls).is_empty() {
        return Err(io::Error::other(format!("{} names no host", program.display())));
    }
    Ok(ClientStatus::Answered)
}

fn lines(output: &str) -> impl Iterator<Item = String> {
    output.lines().map(str::to_owned)
}

fn npm(machine: &Machine, npm: &Path, urls: &mut Vec<String>) -> io::Result<()> {
    // `config get registry` refuses to print a URL with a password, and knows nothing of scopes.
    let output = machine.run(npm, &["config", "list", "--json"])?;
    let settings: serde_json::Map<String, serde_json::Value> = serde_json::from_str(&output)?;
    let is_scoped = |key: &str| key.starts_with('@') && key.ends_with(":registry");
    let scoped = settings.iter().filter(|(key, _)| is_scoped(key)).map(|(_, url)| url);
    match settings.get("registry").and_then(|url| url.as_str()) {
        Some(url) => urls.push(url.to_owned()),
        None => urls.extend(lines(&machine.run(npm, &["config", "get", "registry"])?)),
    }
    urls.extend(scoped.filter_map(|url| url.as_str()).map(str::to_owned));
    Ok(())
}

/// pip's own option parser merges its files, its variables and its defaults.
const PIP_QUESTION: &str = r#"
from urllib.parse import urlsplit
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI
options, _ = create_command("install").parse_args([])
indexes = [] if options.no_index else [options.index_url] + options.extra_index_urls
if any(urlsplit(url).hostname == PyPI.netloc for url in indexes):
    indexes.append("https://" + PyPI.file_storage_domain)
print("\n".join(indexes + options.find_links))
"#;

fn pip(machine: &Machine, pip: &Path, urls: &mut Vec<String>) -> io::Result<()> {
    let python = python_of(pip).or_else(|| machine.find(&["python3", "python"]));
    let python = python.ok_or_else(|| io::Error::other("pip has no Python to run it"))?;
    urls.extend(lines(&machine.run(&python, &["-c", PIP_QUESTION])?));
    Ok(())
}

/// The interpreter that a script names. A version manager's shim names a shell instead.
fn python_of(script: &Path) -> Option<PathBuf> {
    let first = BufReader::new(File::open(script).ok()?.take(4096)).lines().next()?.ok()?;
    let program = Path::new(first.strip_prefix("#!")?.split_whitespace().next()?);
    program.file_name()?.to_str()?.starts_with("python").then(|| program.to_owned())
}

fn go(machine: &Machine, go: &Path, urls: &mut Vec<String>) -> io::Result<()> {
    let output = machine.run(go, &["env", "GOPROXY", "GOSUMDB"])?;
    let mut values = output.lines();
    let proxies = values.next().unwrap_or_default().split([',', '|']);
    // The checksum database is `name`, `name+key` or `name+key url`.
    let database = values.next().and_then(|value| value.split_whitespace().last());
    let database = database.map(|word| match word.split_once('+') {
        Some((name, _key)) if !word.contains("://") => name,
        _ => word,
    });
    for place in proxies.chain(database).map(str::trim).filter(|place| !matches!(*place, "direct" | "off")) {
        urls.push(if place.contains("://") { place.to_owned() } else { format!("https://{place}") });
    }
    Ok(())
}

fn gem(machine: &Machine, gem: &Path, urls: &mut Vec<String>) -> io::Result<()> {
    urls.extend(lines(&machine.run(gem, &["sources", "--list"])?));
    Ok(())
}

fn apt(machine: &Machine, apt: &Path, urls: &mut Vec<String>) -> io::Result<()> {
    // Without `--no-release-info`, apt lists nothing until the first `apt-get update`.
    urls.extend(lines(&machine.run(apt, &["indextargets", "--no-release-info", "--format", "$(REPO_URI)"])?));
    Ok(())
}

fn conda(machine: &Machine, conda: &Path, urls: &mut Vec<String>) -> io::Result<()> {
    let info: serde_json::Value = serde_json::from_str(&machine.run(conda, &["info", "--json"])?)?;
    urls.extend(
        info["channels"].as_array().into_iter().flatten().filter_map(|url| url.as_str()).map(str::to_owned),
    );
    Ok(())
}
