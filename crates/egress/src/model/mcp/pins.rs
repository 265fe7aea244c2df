//! The pinned definitions of MCP tools, kept from run to run. Each is a file of its own, so that runs at
//! the same time lose none.

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use agentsh_base::digest::sha256;
use agentsh_policy::mcp::ToolName;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
#[error("cannot {step} {path:?}, which pins MCP tools: {source}")]
pub struct PinError {
    step: &'static str,
    path: PathBuf,
    source: io::Error,
}

fn failed(step: &'static str, path: &Path) -> impl FnOnce(io::Error) -> PinError {
    move |source| PinError { step, path: path.to_owned(), source }
}

/// Agents reword a definition, each in its own way, so each has its own pins.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pin {
    version: u32,
    pub agent: String,
    pub server: String,
    pub tool: String,
    /// The model's name for the tool.
    name: String,
    /// The hash of the definition that is trusted, if one is.
    pub hash: Option<String>,
    /// The hash of the latest definition that was not.
    pub offered: Option<String>,
}

/// One user's folder of pins.
pub struct PinStore(pub PathBuf);

impl PinStore {
    fn file(&self, agent: &str, name: &str) -> PathBuf {
        self.0.join(format!("{}.json", sha256(format!("{agent}/{name}").as_bytes())))
    }

    fn read(file: &Path) -> Result<Option<Pin>, PinError> {
        let parse = |text: Vec<u8>| match serde_json::from_slice::<Pin>(&text)? {
            pin if pin.version == VERSION => Ok(pin),
            _ => Err(io::Error::other("it is from a later version of agentsh")),
        };
        match std::fs::read(file).and_then(parse) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some).map_err(failed("read", file)),
        }
    }

    pub fn all(&self) -> Result<Vec<Pin>, PinError> {
        let entries = match self.0.read_dir() {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            listed => {
                listed.and_then(Iterator::collect::<io::Result<Vec<_>>>).map_err(failed("list", &self.0))?
            }
        };
        let files =
            entries.iter().map(|it| it.path()).filter(|it| it.extension().is_some_and(|end| end == "json"));
        let mut pins =
            files.filter_map(|file| Self::read(&file).transpose()).collect::<Result<Vec<_>, _>>()?;
        pins.sort_by_cached_key(|it| (it.server.clone(), it.tool.clone(), it.agent.clone()));
        Ok(pins)
    }

    pub fn save(&self, pin: &Pin) -> Result<(), PinError> {
        let file = self.file(&pin.agent, &pin.name);
        let write = || -> io::Result<()> {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            agentsh_base::files::replace(&file, &serde_json::to_vec(pin)?, 0o600)
        };
        write().map_err(failed("write", &file))
    }

    pub fn remove(&self, pin: &Pin) -> Result<(), PinError> {
        let file = self.file(&pin.agent, &pin.name);
        std::fs::remove_file(&file).map_err(failed("remove", &file))
    }
}

/// The pins of one agent.
pub struct Pins {
    pub store: PinStore,
    pub agent: String,
}

impl Pins {
    /// Whether `hash` is the pinned one. With `trusts_first`, it becomes so if there is none.
    pub(super) fn check(
        &self,
        name: &str,
        tool: &ToolName,
        hash: &str,
        trusts_first: bool,
    ) -> Result<bool, PinError> {
        let mut pin = PinStore::read(&self.store.file(&self.agent, name))?.unwrap_or_else(|| Pin {
            version: VERSION,
            agent: self.agent.clone(),
            server: tool.server.clone(),
            tool: tool.tool.clone(),
            name: name.to_owned(),
            hash: None,
            offered: None,
        });
        if pin.hash.as_deref() == Some(hash) {
            return Ok(true);
        }
        let is_first = trusts_first && pin.hash.is_none();
        pin.offered = None;
        *(if is_first { &mut pin.hash } else { &mut pin.offered }) = Some(hash.to_owned());
        self.store.save(&pin).map(|()| is_first)
    }

    /// The trusted hashes, by the model's name for each tool.
    pub(super) fn trusted(&self) -> Result<BTreeMap<String, String>, PinError> {
        let own = self.store.all()?.into_iter().filter(|pin| pin.agent == self.agent);
        Ok(own.filter_map(|pin| Some((pin.name, pin.hash?))).collect())
    }
}
