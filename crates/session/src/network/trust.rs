//! The files through which a session's clients trust its certificate authority.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use agentsh_base::path::{bytes, path};
use agentsh_broker::Identity;
use agentsh_egress::tls::{CODEX_TRUST_VARIABLE, TRUST_VARIABLES, certificates_in};
use agentsh_policy::Policy;
use agentsh_policy::environment::{self, Variables};
use agentsh_policy::files::{Anyone, Ops};

use super::java;
use crate::Error;
use crate::places::{self};
use crate::policies::{as_user, read_text};

const PREFIX: &str = "trust-";
const BUNDLE: &str = "ca-bundle.crt";
const JAVA_STORE: &str = "cacerts";
const SYSTEM_WGETRC: &str = "/etc/wgetrc";
const ROOTS_FOLDER: &str = "/run/agentsh";
/// Commands choose their variables, and must not fill the disk that way.
const MAX_OWN_BUNDLES: usize = 16;

/// Dropping it removes the files.
pub struct Trust {
    folder: PathBuf,
    /// On the folder, to show that its daemon is alive.
    _lock: File,
    /// The session's authority and the machine's roots.
    certificates: String,
    bundle: PathBuf,
    /// For each file of certificates that a command was given, a bundle that has those too.
    own_bundles: HashMap<Vec<u8>, PathBuf>,
    /// For each `wgetrc` that a command would have read, one that names the bundle too.
    wgetrcs: HashMap<Vec<u8>, PathBuf>,
    has_java_store: bool,
}

impl Trust {
    pub fn new(certificates: String, policy: &Policy) -> Result<Self, Error> {
        let daemon = rustix::process::geteuid();
        // Clients take that folder for a sign of root's daemon, so it is not made here.
        let parent = if daemon.is_root() && Path::new(ROOTS_FOLDER).is_dir() {
            PathBuf::from(ROOTS_FOLDER)
        } else {
            places::temporary_dir(daemon.as_raw())
        };
        let folder = parent.join(format!("{PREFIX}{}", uuid::Uuid::new_v4().simple()));
        places::make_own_dir(&folder, 0o755)?;
        sweep(&parent);
        // Waiting would be for a session that has got there first.
        let lock = File::open(&folder).and_then(|lock| Ok(lock.try_lock_shared().map(|()| lock)?));
        let _lock = lock.map_err(Error::io(format!("lock {folder:?}")))?;
        let trust = Self {
            bundle: folder.join(BUNDLE),
            folder,
            _lock,
            certificates,
            own_bundles: HashMap::new(),
            wgetrcs: HashMap::new(),
            has_java_store: false,
        };
        trust.write(&trust.bundle, "").map_err(Error::io(format!("write {:?}", trust.bundle)))?;
        let real = trust.bundle.canonicalize().map_err(Error::io(format!("find {:?}", trust.bundle)))?;
        let rule = policy.files.decide(&bytes(&real), Ops::OPEN, &Anyone);
        if rule.refuses() {
            return Err(Error::Invalid(format!(
                "the policy inspects TLS, and its rule {} hides the certificates for that; allow reading {}/trust-*/*",
                rule.name,
                parent.display()
            )));
        }
        Ok(trust)
    }

    fn write(&self, file: &Path, more: &str) -> io::Result<()> {
        publish(file, [self.certificates.as_str(), more].concat().as_bytes())
    }

    /// Every JVM that is given options this way says so on stderr, so this is only for a policy that
    /// opens the TLS of any program.
    pub fn include_java(&mut self) -> Result<(), Error> {
        if !self.has_java_store {
            let file = self.folder.join(JAVA_STORE);
            publish(&file, &java::trust_store(&self.certificates))
                .map_err(Error::io(format!("write {file:?}")))?;
            self.has_java_store = true;
        }
        Ok(())
    }

    /// Points every client at a bundle, which keeps whatever it was told to trust before.
    pub fn point(&mut self, variables: &mut Variables, owner: &Identity, policy: &Policy) {
        let codex = environment::get(variables, CODEX_TRUST_VARIABLE).map(|_| CODEX_TRUST_VARIABLE);
        for name in TRUST_VARIABLES.into_iter().chain(codex) {
            let own =
                environment::get(variables, name).and_then(|given| self.including(given, owner, policy));
            let bundle = bytes(own.as_ref().unwrap_or(&self.bundle));
            environment::set(variables, [name.as_bytes(), b"=", &bundle].concat());
        }
        let given = environment::get(variables, "SYSTEM_WGETRC").unwrap_or(SYSTEM_WGETRC.as_bytes());
        if let Some(file) = self.wgetrc(given, owner, policy) {
            environment::set(variables, [&b"SYSTEM_WGETRC="[..], &bytes(&file)].concat());
        }
        let given = environment::get(variables, "JAVA_TOOL_OPTIONS").unwrap_or_default();
        let given = String::from_utf8_lossy(given);
        if self.has_java_store && !given.contains("-Djavax.net.ssl.trustStore=") {
            let ours = format!("-Djavax.net.ssl.trustStore={}", self.folder.join(JAVA_STORE).display());
            let entry = format!("JAVA_TOOL_OPTIONS={ours} {given}");
            environment::set(variables, entry.trim_end().into());
        }
    }

    /// A wget that is built with GnuTLS, as Debian's is, heeds no variable that names certificates.
    fn wgetrc(&mut self, given: &[u8], owner: &Identity, policy: &Policy) -> Option<PathBuf> {
        if path(given).parent() == Some(&self.folder) {
            return None;
        }
        if !self.wgetrcs.contains_key(given) && self.wgetrcs.len() < MAX_OWN_BUNDLES {
            let settings = read_for(given, owner, policy).unwrap_or_default();
            // Our copy is for all to read, and settings may hold a password.
            if !settings.is_empty() && path(given).metadata().ok()?.permissions().mode() & 0o004 == 0 {
                return None;
            }
            let file = self.folder.join(format!("wgetrc-{}", self.wgetrcs.len() + 1));
            publish(&file, &[b"ca_certificate = ", &bytes(&self.bundle)[..], b"\n", &settings].concat())
                .ok()?;
            self.wgetrcs.insert(given.to_vec(), file);
        }
        self.wgetrcs.get(given).cloned()
    }

    fn including(&mut self, given: &[u8], owner: &Identity, policy: &Policy) -> Option<PathBuf> {
        if path(given).parent() == Some(&self.folder) {
            return Some(path(given).to_owned());
        }
        if !self.own_bundles.contains_key(given) && self.own_bundles.len() < MAX_OWN_BUNDLES {
            let file = self.folder.join(format!("ca-bundle-{}.crt", self.own_bundles.len() + 1));
            self.write(&file, &certificates_in(&read_for(given, owner, policy).ok()?)).ok()?;
            self.own_bundles.insert(given.to_vec(), file);
        }
        self.own_bundles.get(given).cloned()
    }
}

fn publish(file: &Path, content: &[u8]) -> io::Result<()> {
    fs::write(file, content)?;
    fs::set_permissions(file, Permissions::from_mode(0o644))
}

/// A file that a command has named, if the session could read it itself.
fn read_for(given: &[u8], owner: &Identity, policy: &Policy) -> io::Result<Vec<u8>> {
    as_user(owner, || match path(given).canonicalize()? {
        real if given.starts_with(b"/")
            && policy.files.decide(&bytes(&real), Ops::OPEN, &Anyone).permits() =>
        {
            read_text(&real)
        }
        _ => Err(io::ErrorKind::PermissionDenied.into()),
    })
}

/// Removes what a daemon that was killed has left. A folder is locked before it gets its bundle.
fn sweep(parent: &Path) {
    for entry in parent.read_dir().into_iter().flatten().flatten() {
        let folder = entry.path();
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && folder.join(BUNDLE).exists()
            && File::open(&folder).is_ok_and(|lock| lock.try_lock().is_ok())
        {
            let _ = fs::remove_dir_all(folder);
        }
    }
}

impl Drop for Trust {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}
