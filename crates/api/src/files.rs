//! Upload and download. The daemon never opens the file: it runs its own binary as a command of the
//! session, so the session's user, rules, trash, audit and redaction apply as they do to any other.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use agentsh_base::path::bytes;
use agentsh_base::text::lossy;
use agentsh_session::command::{CommandRequest, Denial};
use agentsh_session::{Error, Session};
use serde_json::{Value, json};

use crate::arguments::Arguments;
use crate::exec::{collect, no_inputs};
use crate::server::ApiCall;

/// The first argument that makes `agentsh` the command that reads or writes the file.
pub const TRANSFER_ARGUMENT: &str = "--transfer";
const MAX_DOWNLOAD_BYTES: u64 = 64 << 20;

const MISSING: u32 = 10;
const FORBIDDEN: u32 = 11;
const TOO_LARGE: u32 = 12;
const FAILED: u32 = 13;

/// The real path that the API means by `given`.
pub fn real_path(session: &Session, given: &str) -> PathBuf {
    let joined = session.state.lock().directory.join(given);
    let shown = session.describe().cwd;
    let is_virtual =
        Path::new(&shown).starts_with("/workspace") && Path::new(&shown) != session.state.lock().directory;
    match joined.strip_prefix("/workspace") {
        Ok(rest) if is_virtual && !joined.starts_with(&session.workspace) => session.workspace.join(rest),
        _ => joined,
    }
}

impl ApiCall {
    /// The file, and whether secrets in it were masked. That happens only if the caller agrees to it.
    pub async fn download(&self, arguments: &Arguments) -> Result<(Vec<u8>, bool), Error> {
        let accepts_redacted = arguments.flag("redacted")?.unwrap_or(false);
        let (path, [content, said]) = self.transfer("get", arguments, Vec::new()).await?;
        let is_redacted = !said.ends_with(fingerprint(&content).as_bytes());
        if is_redacted && !accepts_redacted {
            return Err(Error::Conflict(format!(
                "{} holds text that this session masks as a secret; add redacted=true to get it masked",
                path.display()
            )));
        }
        Ok((content, is_redacted))
    }

    pub async fn upload(&self, arguments: &Arguments, content: Vec<u8>) -> Result<Value, Error> {
        let size = content.len();
        let (path, _) = self.transfer("put", arguments, content).await?;
        Ok(json!({ "path": path.to_string_lossy(), "size": size }))
    }

    async fn transfer(
        &self,
        way: &str,
        arguments: &Arguments,
        stdin: Vec<u8>,
    ) -> Result<(PathBuf, [Vec<u8>; 2]), Error> {
        self.peer.user()?;
        let session = self.session(arguments)?;
        let path = real_path(&session, arguments.required("path")?);
        let own = agentsh_base::files::own_program().map_err(Error::io("find our own binary"))?;
        let argv = vec![own, TRANSFER_ARGUMENT.into(), way.into(), bytes(&path)];
        let start = CommandRequest { session_id: session.id.clone(), argv, stdin, ..Default::default() };
        drop(session);
        let (exit, output) = collect(self.spawn(start, Vec::new(), no_inputs())).await?;

        let cause = format!("{}{}", lossy(&output[1]), exit.error.trim_start_matches("agentsh: "));
        let cause = format!("{}: {}", path.display(), cause.trim_end());
        Err(match (exit.code, exit.denials.last()) {
            (0, _) => return Ok((path, output)),
            (MISSING, _) => Error::NotFound(cause),
            (TOO_LARGE, _) => Error::TooLarge(cause),
            (FAILED, _) => Error::Invalid(cause),
            (_, Some(Denial { operation, target, rule, message, .. })) => Error::Refused(
                format!("denied {operation} {target} (rule={rule}) {message}").trim_end().to_owned(),
            ),
            (FORBIDDEN, None) => Error::Refused(cause),
            _ => Error::io("transfer the file")(io::Error::other(cause)),
        })
    }
}

/// Tells whether the bytes that left the session are those that were read. It has no digits, in
/// which the redactor might see a card number.
fn fingerprint(content: &[u8]) -> String {
    let mut hasher = DefaultHasher::new();
    hasher.write(content);
    let hash = hasher.finish();
    (0..16).map(|place| char::from(b'a' + (hash >> (4 * place) & 15) as u8)).collect()
}

/// `agentsh --transfer get|put PATH`, inside the session.
pub fn transfer_main() -> i32 {
    let arguments: Vec<OsString> = std::env::args_os().skip(2).collect();
    let outcome = match &arguments[..] {
        [way, path] if way == "get" => get(path.as_ref()),
        [way, path] if way == "put" => put(path.as_ref()),
        _ => Err(io::Error::other("expected `get` or `put`, and a path")),
    };
    let Err(cause) = outcome else { return 0 };
    let _ = writeln!(io::stderr(), "{cause}");
    match cause.kind() {
        ErrorKind::NotFound => MISSING,
        ErrorKind::PermissionDenied => FORBIDDEN,
        ErrorKind::FileTooLarge => TOO_LARGE,
        _ => FAILED,
    }
    .cast_signed()
}

/// A pipe or a device would have no end.
fn open_regular(options: &mut std::fs::OpenOptions, path: &Path) -> io::Result<std::fs::File> {
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

fn get(path: &Path) -> io::Result<()> {
    let mut content = Vec::new();
    open_regular(std::fs::File::options().read(true), path)?
        .take(MAX_DOWNLOAD_BYTES + 1)
        .read_to_end(&mut content)?;
    if content.len() as u64 > MAX_DOWNLOAD_BYTES {
        return Err(io::Error::new(ErrorKind::FileTooLarge, "a download is at most 64 MiB"));
    }
    io::stdout().write_all(&content).and_then(|()| io::stdout().flush())?;
    io::stderr().write_all(fingerprint(&content).as_bytes())
}

fn put(path: &Path) -> io::Result<()> {
    path.parent().filter(|folder| !folder.exists()).map_or(Ok(()), std::fs::create_dir_all)?;
    let mut file = open_regular(std::fs::File::options().write(true).create(true).truncate(true), path)?;
    let mut content = Vec::new();
    io::stdin().read_to_end(&mut content)?;
    file.write_all(&content)
}
