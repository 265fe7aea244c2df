//! Where things are kept when the config does not say.

use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use agentsh_base::accounts::account_home;
pub(crate) use agentsh_quarantine::temporary_dir;
use rustix::fs::Access;
use rustix::process::geteuid;

use crate::Error;

pub const SYSTEM_CONFIG_DIR: &str = "/etc/agentsh";
pub const SYSTEM_DATA_DIR: &str = "/var/lib/agentsh";
pub const EVENTS_FILE: &str = "events.db";

fn from_environment(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute())
}

pub(crate) fn own_home() -> Option<PathBuf> {
    from_environment("HOME").or_else(|| account_home(geteuid().as_raw()))
}

pub(crate) fn config_dir_in(home: &Path) -> PathBuf {
    home.join(".config/agentsh")
}

pub(crate) fn data_dir_in(home: &Path) -> PathBuf {
    home.join(".local/state/agentsh")
}

/// The user's own, then the system's.
pub fn config_dirs() -> Vec<PathBuf> {
    let own = from_environment("XDG_CONFIG_HOME")
        .map(|base| base.join("agentsh"))
        .or_else(|| Some(config_dir_in(&own_home()?)));
    own.into_iter().chain([SYSTEM_CONFIG_DIR.into()]).collect()
}

/// The first that exists beside the config or in a config folder, else where this user can make one.
pub fn registries_file(config: Option<&Path>) -> PathBuf {
    const NAME: &str = "registries.yml";
    let system = Path::new(SYSTEM_CONFIG_DIR).join(NAME);
    let beside = config.map(|config| config.with_file_name(NAME));
    if let Some(found) = beside
        .into_iter()
        .chain(config_dirs().iter().map(|folder| folder.join(NAME)))
        .find(|file| file.exists())
    {
        return found;
    }
    let has_home = own_home().is_some_and(|home| rustix::fs::access(home, Access::WRITE_OK).is_ok());
    match config_dirs().first() {
        _ if geteuid().is_root() => system,
        Some(own) if has_home => own.join(NAME),
        _ => data_dir().join(NAME),
    }
}

pub fn data_dir() -> PathBuf {
    let chosen = std::env::var_os("AGENTSH_DATA_DIR").and_then(|folder| std::path::absolute(folder).ok());
    chosen.unwrap_or_else(|| {
        if geteuid().is_root() {
            return SYSTEM_DATA_DIR.into();
        }
        let in_home = || {
            own_home()
                .filter(|home| rustix::fs::access(home, Access::WRITE_OK).is_ok())
                .map(|home| data_dir_in(&home))
        };
        let state = from_environment("XDG_STATE_HOME").map(|base| base.join("agentsh"));
        state.or_else(in_home).unwrap_or_else(|| temporary_dir(geteuid().as_raw()).join("state"))
    })
}

pub fn mcp_pins_dir() -> PathBuf {
    data_dir().join("mcp-pins")
}

/// Makes `folder` with `mode`, whatever the umask, and checks that no other user controls it.
pub fn make_own_dir(folder: &Path, mode: u32) -> Result<(), Error> {
    let failed = || Error::io(format!("create {folder:?}"));
    for missing in
        folder.ancestors().take_while(|above| !above.exists()).collect::<Vec<_>>().into_iter().rev()
    {
        match std::fs::DirBuilder::new().mode(mode).create(missing) {
            Ok(()) => {
                rustix::fs::chmod(missing, mode.into()).map_err(Error::io(format!("create {missing:?}")))?
            }
            Err(cause) if cause.kind() == std::io::ErrorKind::AlreadyExists => {}
            Err(cause) => return Err(failed()(cause)),
        }
    }
    // Anyone can make this one first. Elsewhere the folder is the operator's choice.
    let shared = temporary_dir(geteuid().as_raw());
    if folder.starts_with(&shared) && shared.symlink_metadata().map_err(failed())?.uid() != geteuid().as_raw()
    {
        return Err(Error::Invalid(format!("{shared:?} belongs to another user")));
    }
    Ok(())
}

/// The file whose lock gives a daemon the right to listen at `socket`.
pub fn lock_path(socket: &Path) -> PathBuf {
    socket.with_added_extension("lock")
}
