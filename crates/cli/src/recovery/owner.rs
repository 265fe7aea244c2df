//! Whose data a command works on, and where that is.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use agentsh_base::accounts::{Account, parse_id};
use agentsh_base::text::lossy;
use agentsh_quarantine::{Trash, state_dir};
use agentsh_session::config::Config;
use anyhow::{Context, Result, bail};
use rustix::process::{Gid, Uid, geteuid};
use rustix::thread;

#[derive(clap::Args)]
pub struct OwnerArgs {
    /// As root: become this user, and work on their data
    #[arg(long, value_name = "NAME|UID")]
    pub user: Option<String>,
    /// The home trash [default: sandbox.fuse.audit.trash_path, else `trash` in the state folder]
    #[arg(long, value_name = "DIR")]
    pub trash_path: Option<PathBuf>,
    /// The config that sets the trash's path, TTL and quota
    #[arg(long, env = "AGENTSH_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

pub struct OwnerStores {
    pub state: PathBuf,
    pub trash: Arc<Trash>,
}

/// A number needs no entry, as in a container that was started with `--user`.
fn find_account(user: &str) -> Result<Account> {
    let unlisted = |uid| Account { name: user.into(), uid, gid: uid, home: None };
    let by_id = || parse_id(user.as_bytes()).map(|uid| Account::by_id(uid).unwrap_or_else(|| unlisted(uid)));
    Account::by_name(user).or_else(by_id).with_context(|| format!("there is no user {user:?}"))
}

/// This changes the calling thread only, which is the only one.
fn become_for_good(account: &Account) -> Result<()> {
    let groups: Vec<_> = account.groups().into_iter().chain([account.gid]).map(Gid::from_raw).collect();
    let (uid, gid) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
    thread::set_thread_groups(&groups)
        .and_then(|()| thread::set_thread_res_gid(gid, gid, gid))
        .and_then(|()| thread::set_thread_res_uid(uid, uid, uid))
        .with_context(|| format!("cannot become {}", lossy(&account.name)))
}

impl OwnerArgs {
    /// A config that was only found, and does not load, must not stand between a user and an undo.
    fn config(&self) -> Result<Config> {
        if self.config.is_some() {
            return Ok(Config::load(self.config.as_deref())?);
        }
        Ok(Config::load(Config::discover().as_deref()).unwrap_or_else(|error| {
            say!("{error}; using the default trash");
            Config::default()
        }))
    }

    pub fn enter(&self) -> Result<OwnerStores> {
        let other = self.user.as_deref().map(find_account).transpose()?;
        let other = other.filter(|account| account.uid != geteuid().as_raw());
        if other.is_some() && !geteuid().is_root() {
            bail!("only root can work on another user's data");
        }
        // Before the switch, so that root's AGENTSH_DATA_DIR does not pass for the user's.
        let uid = other.as_ref().map_or(geteuid().as_raw(), |account| account.uid);
        let state = state_dir(uid, None);
        let mut settings = self.config()?.fuse.trash(uid);
        if let Some(home) = &self.trash_path {
            settings.home = super::plain(home)?;
        }
        other.as_ref().map(become_for_good).transpose()?;
        Ok(OwnerStores { state, trash: Trash::new(settings) })
    }
}

impl OwnerStores {
    /// For root, a note that what was lost in `folder` may be with another user.
    pub fn hint(&self, folder: &Path) -> Option<String> {
        let with_trash = self.trash.discover(folder).into_iter();
        let owners = folder.ancestors().filter_map(|above| above.metadata().ok()).map(|found| found.uid());
        let has_state = |&uid: &u32| uid != 0 && state_dir(uid, None).exists();
        let uid = with_trash.chain(owners.filter(has_state)).next().filter(|_| geteuid().is_root())?;
        let name = agentsh_base::text::printable_name(&find_account(&uid.to_string()).ok()?.name);
        Some(format!(
            "each user has their own trash and checkpoints, and {name} works here: add `--user {name}`"
        ))
    }

    /// Adds the hint to a "not found".
    pub fn explain(&self, folder: &Path, missing: impl std::fmt::Display) -> anyhow::Error {
        match self.hint(folder) {
            Some(hint) => anyhow::anyhow!("{missing}; {hint}"),
            None => anyhow::anyhow!("{missing}"),
        }
    }
}
