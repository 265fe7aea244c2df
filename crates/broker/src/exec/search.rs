//! Finds a program by its name, as a shell would.

use agentsh_policy::environment;
use rustix::io::Errno;

/// Searched when a command's environment has no `PATH`.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Whether this path is a file with an execute bit. `stat` is not trapped.
pub fn is_executable(path: &[u8]) -> bool {
    rustix::fs::stat(path)
        .is_ok_and(|stat| stat.st_mode & libc::S_IFMT == libc::S_IFREG && stat.st_mode & 0o111 != 0)
}

/// Where a shell with this environment would find `name`.
pub fn find_program(
    name: &[u8],
    variables: &[Vec<u8>],
    usable: impl Fn(&[u8]) -> bool,
) -> Result<Vec<u8>, Errno> {
    if name.contains(&b'/') {
        return Ok(name.to_vec());
    }
    let search = environment::get(variables, "PATH").unwrap_or(DEFAULT_PATH.as_bytes());
    let within = |folder: &[u8]| [if folder.is_empty() { b"." } else { folder }, b"/", name].concat();
    search.split(|&byte| byte == b':').map(within).find(|path| usable(path)).ok_or(Errno::NOENT)
}
