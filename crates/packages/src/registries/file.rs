//! `registries.yml`, which the operator and the daemon both write.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use agentsh_policy::yaml::{self, Word, Words};
use agentsh_policy::{LoadError, keywords};
use serde::{Deserialize, Deserializer};

use super::{ECOSYSTEMS, Endpoint};

const HEADER: &str = "# The hosts that `registries:` stands for in a network rule.\n\
                      # Edit an entry, or delete it to have the installed client asked again.\n";

pub type RegistryMap = BTreeMap<&'static str, Arc<[Endpoint]>>;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RegistryKey(&'static str);

impl<'de> Deserialize<'de> for RegistryKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Word::deserialize(deserializer).map(|word| word.0)
    }
}

keywords!(RegistryKey, "registry", ECOSYSTEMS.map(|name| (name, name)), Self);

pub fn load(file: &Path) -> Result<RegistryMap, LoadError> {
    let label = file.to_string_lossy();
    let text =
        read(file).map_err(|cause| LoadError::new(&label, None, format!("cannot read it: {cause}")))?;
    parse(&label, &text)
}

/// A missing file is an empty one.
fn read(file: &Path) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    match fs::metadata(file) {
        Ok(found) if found.is_file() => {
            File::open(file)?.take(yaml::MAX_FILE_BYTES as u64 + 1).read_to_end(&mut text)?;
        }
        Ok(_) => return Err(io::Error::other("it is not a regular file")),
        Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {}
        Err(cause) => return Err(cause),
    }
    Ok(text)
}

fn parse(label: &str, text: &[u8]) -> Result<RegistryMap, LoadError> {
    let written: Option<BTreeMap<RegistryKey, Words<Endpoint>>> = yaml::parse(label, text)?;
    Ok(written
        .into_iter()
        .flatten()
        .map(|(name, hosts)| (name.0, hosts.values().cloned().collect()))
        .collect())
}

/// Sets one entry, atomically. A file that does not load is left alone.
pub fn record(file: &Path, ecosystem: &'static str, hosts: &Arc<[Endpoint]>) -> io::Result<()> {
    // A link into a dotfiles repository stays a link.
    let file = fs::canonicalize(file).or_else(|_| std::path::absolute(file))?;
    let folder = file.parent().ok_or(io::ErrorKind::IsADirectory)?;
    fs::create_dir_all(folder)?;
    // Other threads and daemons record too. The file is replaced, so the lock is on its folder.
    let lock = File::open(folder)?;
    lock.lock()?;

    let permissions = fs::metadata(&file).map_or(Permissions::from_mode(0o644), |found| found.permissions());
    if permissions.readonly() {
        return Err(io::Error::other("the file is read-only"));
    }
    let (label, old) = (file.to_string_lossy(), read(&file)?);
    let mut entries = parse(&label, &old).map_err(io::Error::other)?;
    entries.insert(ecosystem, hosts.clone());

    // Editing lines keeps the comments. A layout that defeats it, such as JSON, is written afresh.
    let edited = str::from_utf8(&old).ok().map(|old| replace_entry(old, ecosystem, hosts));
    let edited = edited.filter(|text| parse(&label, text.as_bytes()).is_ok_and(|read| read == entries));
    let text = edited.unwrap_or_else(|| {
        entries.iter().fold(HEADER.to_owned(), |text, (name, hosts)| text + &render(name, hosts))
    });

    agentsh_base::files::replace(&file, text.as_bytes(), permissions.mode())
}

fn replace_entry(old: &str, ecosystem: &str, hosts: &[Endpoint]) -> String {
    let mut text = if old.is_empty() { HEADER.to_owned() } else { String::new() };
    let mut entry = Some(render(ecosystem, hosts));
    let mut inside = false;
    for line in old.lines() {
        let is_remark = line.trim().is_empty() || line.trim_start().starts_with('#');
        if !is_remark && !line.starts_with([' ', '-', ']']) {
            inside = line.split_once(':').is_some_and(|(key, _)| key.trim().eq_ignore_ascii_case(ecosystem));
        }
        if inside && !is_remark {
            text.extend(entry.take());
        } else {
            text.extend([line, "\n"]);
        }
    }
    text.extend(entry);
    text
}

fn render(ecosystem: &str, hosts: &[Endpoint]) -> String {
    let hosts: Vec<String> = hosts.iter().map(|host| format!("\"{host}\"")).collect();
    format!("{ecosystem}: [{}]\n", hosts.join(", "))
}
