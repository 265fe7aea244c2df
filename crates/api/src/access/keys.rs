//! API keys.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use agentsh_base::accounts::{Account, parse_id};
use agentsh_broker::Identity;
use agentsh_policy::LoadError;
use agentsh_policy::yaml::{self, List, Spanned, Word};
use agentsh_session::{Error, Role, identity};
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HeaderName};
use serde::Deserialize;
use subtle::ConstantTimeEq;

/// Nothing slows a guesser down, so a key has to be beyond guessing.
const MIN_LENGTH: usize = 16;

pub struct ApiKey {
    pub id: String,
    pub role: Role,
    pub user: Option<Identity>,
    secret: String,
}

pub struct Keys {
    header: HeaderName,
    keys: Vec<ApiKey>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KeyEntry {
    id: Spanned<Word<String>>,
    key: Word<String>,
    role: Option<Word<Role>>,
    user: Option<Word<String>>,
    #[serde(rename = "description")]
    _description: Option<Word<String>>,
}

fn user_id(name: &str) -> Option<u32> {
    Account::by_name(name).map(|account| account.uid).or_else(|| parse_id(name.as_bytes()))
}

impl Keys {
    pub fn load(file: &Path, header: HeaderName) -> Result<Self, LoadError> {
        let label = file.to_string_lossy();
        let unreadable = |cause| LoadError::new(&label, None, format!("cannot read the API keys: {cause}"));
        let found = file.metadata().map_err(unreadable)?;
        if found.mode() & 0o077 != 0 || ![0, rustix::process::geteuid().as_raw()].contains(&found.uid()) {
            let cause =
                "other users can get at these API keys; give the file to the daemon's user, with mode 600";
            return Err(LoadError::new(&label, None, cause));
        }
        let List(entries) = yaml::parse(&label, &agentsh_session::read_text(file).map_err(unreadable)?)?;
        let mut keys: Vec<ApiKey> = Vec::new();
        for KeyEntry { id, key: Word(secret), role, user, .. } in entries {
            let (line, Word(id)) = (id.line, id.value);
            let faulty = |cause: &str| LoadError::new(&label, Some(line), format!("the key `{id}` {cause}"));
            if secret.len() < MIN_LENGTH || !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(faulty(&format!(
                    "needs at least {MIN_LENGTH} printable characters, and no spaces"
                )));
            }
            if keys.iter().any(|earlier| earlier.id == id || earlier.secret == secret) {
                return Err(faulty("repeats an earlier one"));
            }
            let uid = user.map(|Word(name)| user_id(&name).ok_or_else(|| faulty("names an unknown user")));
            let user = uid.transpose()?.map(identity);
            keys.push(ApiKey { id, role: role.map_or(Role::Agent, |role| role.0), user, secret });
        }
        if keys.is_empty() {
            return Err(LoadError::new(&label, None, "the file lists no API keys"));
        }
        Ok(Self { header, keys })
    }

    /// Compares with every key, in a time that does not depend on how much of one was right.
    pub fn presented(&self, headers: &HeaderMap) -> Result<&ApiKey, Error> {
        let bearer = || headers.get(AUTHORIZATION)?.as_bytes().strip_prefix(b"Bearer ");
        let given = headers.get(&self.header).map(|value| value.as_bytes()).or_else(bearer);
        let given =
            given.ok_or_else(|| Error::Unauthenticated(format!("send an API key in {}", self.header)))?;
        let found = self.keys.iter().fold(None, |found, key| {
            if key.secret.as_bytes().ct_eq(given).into() { Some(key) } else { found }
        });
        found.ok_or_else(|| Error::Unauthenticated("this API key is not valid".to_owned()))
    }
}
