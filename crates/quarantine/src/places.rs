//! Our own folders and files, which are private whatever the umask.

use std::hash::{BuildHasher, RandomState};
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use agentsh_base::accounts::account_home;
use agentsh_base::path::as_bytes;
use rustix::fs::{self, Access, AtFlags, CWD, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::geteuid;

use crate::error::{StepContext, errno, optional};
use crate::{Error, Result};

/// How the name of a trash on another mount starts, and that of a file we are about to put in place.
pub const TRASH_PREFIX: &str = ".agentsh_trash";

const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// The state of a user who has no home to write to, and the socket of one with no runtime folder.
pub fn temporary_dir(uid: u32) -> PathBuf {
    format!("/tmp/agentsh-{uid}").into()
}

/// Where a user's trash, checkpoints and held changes are. `home` is the account's, and is looked
/// up if it is not given. The answer does not depend on who asks, except for `AGENTSH_DATA_DIR`.
pub fn state_dir(uid: u32, home: Option<&Path>) -> PathBuf {
    // A daemon's thread may have borrowed the user's effective id. The real one is the process's.
    let chosen = std::env::var_os("AGENTSH_DATA_DIR").filter(|_| rustix::process::getuid().as_raw() == uid);
    if let Some(folder) = chosen.and_then(|folder| std::path::absolute(folder).ok()) {
        return folder;
    }
    if uid == 0 {
        return "/var/lib/agentsh".into();
    }
    let is_writable = |home: &PathBuf| {
        let allowed = fs::stat(home).is_ok_and(|stat| {
            let wanted = if stat.st_uid == uid { 0o300 } else { 0o003 };
            stat.st_mode & wanted == wanted
        });
        allowed && fs::statvfs(home).is_ok_and(|mount| !mount.f_flag.contains(fs::StatVfsMountFlags::RDONLY))
    };
    let home = home.map(Path::to_owned).or_else(|| account_home(uid)).filter(is_writable);
    home.map_or_else(|| temporary_dir(uid).join("state"), |home| home.join(".local/state/agentsh"))
}

pub(crate) fn can_write(folder: impl AsFd) -> bool {
    fs::accessat(folder, ".", Access::WRITE_OK | Access::EXEC_OK, AtFlags::EACCESS).is_ok()
}

fn check_owner(stat: &fs::Stat, folder: &Path) -> Result<()> {
    if stat.st_uid == geteuid().as_raw() {
        return Ok(());
    }
    Err(Error::Invalid(format!("{} belongs to another user (uid {})", folder.display(), stat.st_uid)))
}

/// Anyone can make the folder in /tmp first.
fn check_temporary(folder: &Path) -> Result<()> {
    let shared = temporary_dir(geteuid().as_raw());
    match folder.starts_with(&shared).then(|| fs::lstat(&shared)) {
        Some(Ok(stat)) => check_owner(&stat, &shared),
        _ => Ok(()),
    }
}

/// Opens a folder of ours. The way to it is the operator's choice, and may hold symlinks.
pub(crate) fn open_own(folder: &Path) -> Result<Option<OwnedFd>> {
    let Some(fd) = optional(fs::open(folder, FOLDER, Mode::empty())).step("open", as_bytes(folder))? else {
        return Ok(None);
    };
    check_temporary(folder)?;
    check_owner(&fs::fstat(&fd).step("open", as_bytes(folder))?, folder)?;
    Ok(Some(fd))
}

pub(crate) fn make_own(folder: &Path) -> Result<OwnedFd> {
    let missing: Vec<_> =
        folder.ancestors().take_while(|above| !above.as_os_str().is_empty() && !above.exists()).collect();
    for above in missing.into_iter().rev() {
        check_temporary(above)?;
        make_folder(CWD, as_bytes(above)).step("create", as_bytes(above))?;
    }
    open_own(folder)?.ok_or(Errno::NOTDIR).step("create", as_bytes(folder))
}

/// Makes a private folder if there is none, and says whether it did.
pub(crate) fn make_folder(parent: impl AsFd, name: &[u8]) -> rustix::io::Result<bool> {
    match fs::mkdirat(&parent, name, Mode::RWXU) {
        Err(Errno::EXIST) => Ok(false),
        Err(cause) => Err(cause),
        Ok(()) => {
            let made = crate::tree::descend(parent, name)?;
            match fs::fstat(&made)?.st_mode {
                mode if mode & 0o700 == 0o700 => Ok(true),
                mode => crate::node::chmod(&made, mode & 0o7777 | 0o700).map(|()| true),
            }
        }
    }
}

pub(crate) fn open_folder(parent: impl AsFd, name: &[u8]) -> rustix::io::Result<OwnedFd> {
    fs::openat(parent, name, FOLDER | OFlags::NOFOLLOW, Mode::empty())
}

pub(crate) fn create(folder: impl AsFd, name: &[u8], flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let flags = flags | OFlags::WRONLY | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = fs::openat(folder, name, flags, Mode::RUSR | Mode::WUSR)?;
    if fs::fstat(&file)?.st_mode & 0o600 != 0o600 {
        fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    }
    Ok(file)
}

/// Has `make` create `staged` and move it to its place. If that fails, nothing is left under that name.
pub(crate) fn staging<T, E>(
    folder: impl AsFd,
    staged: &[u8],
    make: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    make().inspect_err(|_| _ = fs::unlinkat(folder, staged, AtFlags::empty()))
}

pub(crate) fn open(folder: impl AsFd, name: &[u8]) -> rustix::io::Result<std::fs::File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(fs::openat(folder, name, flags, Mode::empty())?.into())
}

pub(crate) fn read(folder: impl AsFd, name: &[u8]) -> rustix::io::Result<Vec<u8>> {
    let mut text = Vec::new();
    open(folder, name)?.read_to_end(&mut text).map_err(errno)?;
    Ok(text)
}

/// As much of a file of records as holds its first.
pub(crate) fn read_first(folder: impl AsFd, name: &[u8]) -> rustix::io::Result<Vec<u8>> {
    use std::io::BufRead;
    let (mut file, mut text) = (std::io::BufReader::new(open(folder, name)?), Vec::new());
    for _ in 0..2 {
        file.read_until(b'\n', &mut text).map_err(errno)?;
    }
    Ok(text)
}

/// Makes a small file hold `text`, unless it does.
pub(crate) fn ensure(folder: impl AsFd, name: &[u8], text: &[u8]) -> rustix::io::Result<()> {
    use std::io::Write;
    if read(&folder, name).is_ok_and(|found| found == text) {
        return Ok(());
    }
    std::fs::File::from(create(folder, name, OFlags::TRUNC)?).write_all(text).map_err(errno)
}

pub(crate) fn lock(file: impl AsFd, how: FlockOperation) -> rustix::io::Result<()> {
    rustix::io::retry_on_intr(|| fs::flock(&file, how))
}

pub(crate) fn try_lock(file: impl AsFd) -> bool {
    fs::flock(file, FlockOperation::NonBlockingLockExclusive).is_ok()
}

/// Sixteen hex digits that sort by time: milliseconds, then chance.
pub(crate) fn new_id() -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    format!("{:011x}{:05x}", now.as_millis(), RandomState::new().hash_one(now) & 0xf_ffff)
}

pub(crate) fn as_id(name: &[u8]) -> Option<&str> {
    str::from_utf8(name).ok().filter(|_| name.len() == 16 && name.iter().all(u8::is_ascii_hexdigit))
}
