//! A workspace with a trash beside it, and a command that works in it.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use agentsh_quarantine::{
    Batch, DirEntryRef, Entry, Filter, Intent, Label, Renamed, Result, Settings, TRASH_PREFIX, Token, Trash,
    Undo, Undone,
};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{self, UnshareFlags};

pub const DEV: u32 = 4242;

/// A little of everything that a workspace can hold.
pub const VARIETY: &str = r#"
    mkdir -p src/deep/er empty .git/objects locked
    echo main > src/main.rs; echo same > src/deep/mod.rs; echo other > src/deep/er/mod.rs
    echo ref > .git/HEAD; echo index > .git/index; echo blob > .git/objects/ab; chmod 444 .git/objects/ab
    printf '\0\1\2' > tool; chmod 4755 tool; echo secret > sealed; : > blank
    ln src/main.rs twin; ln -s src/main.rs link; ln -s /nowhere dangling; mkfifo pipe
    echo odd > "$(printf 'new\nline %%41 \377')"
    truncate -s 1M sparse; echo end >> sparse
    python3 -c 'import os; [os.setxattr(p, "user.note", b"\xff%") for p in ("src", "sealed")]'
    chmod 400 sealed; chmod 555 locked; chmod 2750 src/deep
    find . -mindepth 1 ! -name '.agentsh*' -exec touch -h -d '2001-02-03 04:05:06.789' {} +
"#;

pub struct Site {
    pub root: PathBuf,
    pub workspace: PathBuf,
    pub state: PathBuf,
    pub trash: Arc<Trash>,
}

/// Runs a test on a thread with a mount namespace and a umask of its own.
pub fn isolated(test: impl FnOnce(&Site) + Send) {
    // One test's fork would hold another's file locks until its exec.
    static TURN: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _turn = TURN.lock();
    assert!(geteuid().is_root(), "these tests need root; run them with `make test`");
    let scratch = tempfile::tempdir().unwrap();
    let site = Site::at(&scratch.path().canonicalize().unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // SAFETY: the descriptor table stays shared, so no descriptor changes its meaning.
            unsafe { thread::unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }.unwrap();
            // As a mount of its own, it holds any trash that a test makes.
            sh(&site.root, "mount --make-rprivate /; chmod 755 .; mkdir ws state; mount --bind . .");
            test(&site);
        });
    });
}

pub fn as_both(test: impl Fn(&Site) + Sync) {
    isolated(&test);
    isolated(|site| site.as_dev(|| test(site)));
}

#[track_caller]
pub fn sh(folder: &Path, script: &str) -> String {
    let mut command = std::process::Command::new("bash");
    // Without -p, bash would go back to the real user, who is root.
    command.args(["-pec", &format!("umask 022; {script}")]).current_dir(folder);
    let output = command.env("PATH", "/usr/bin:/bin:/usr/sbin").output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
}

impl Site {
    pub fn at(root: &Path) -> Self {
        let state = root.join("state");
        let trash = Trash::new(Settings::in_state(&state));
        Self { root: root.to_owned(), workspace: root.join("ws"), state, trash }
    }

    /// As a daemon's thread does, it takes only the effective ids.
    pub fn as_dev(&self, test: impl FnOnce()) {
        sh(&self.root, &format!("chown {DEV}:{DEV} ws state"));
        thread::set_thread_groups(&[]).unwrap();
        thread::set_thread_res_gid(None, Gid::from_raw(DEV), None).unwrap();
        thread::set_thread_res_uid(None, Uid::from_raw(DEV), None).unwrap();
        test();
        thread::set_thread_res_uid(None, Uid::ROOT, None).unwrap();
        thread::set_thread_res_gid(None, Gid::ROOT, None).unwrap();
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        sh(&self.workspace, script)
    }

    pub fn command(&self, id: &str) -> Command {
        self.command_with(&self.trash, id)
    }

    pub fn command_with(&self, trash: &Arc<Trash>, id: &str) -> Command {
        let workspace = self.workspace.clone();
        let label = Label {
            session: "s".into(),
            command: id.into(),
            summary: id.into(),
            workspace,
            ..Label::default()
        };
        Command { batch: trash.batch(label), workspace: self.workspace.clone() }
    }

    /// Runs a command to its end.
    pub fn run(&self, id: &str, work: impl FnOnce(&Command)) {
        let command = self.command(id);
        work(&command);
        command.batch.close();
    }

    pub fn entries(&self) -> Vec<Entry> {
        self.trash.list(Filter::default()).unwrap()
    }

    #[track_caller]
    pub fn entry(&self, path: &str) -> Entry {
        let path = self.workspace.join(path);
        self.entries().into_iter().rfind(|entry| entry.path == path.as_os_str().as_bytes()).unwrap()
    }

    pub fn undo_with(&self, undo: Undo) -> Result<Undone> {
        // An undo takes in the trashes above the workspace. A later purge must not reach a real one.
        Trash::new(self.trash.settings().clone()).undo(Undo { workspace: self.workspace.clone(), ..undo })
    }

    pub fn undo(&self) -> Result<Undone> {
        self.undo_with(Undo::default())
    }

    /// Also takes back the changes that the command made to files before it deleted them.
    pub fn undo_wholly(&self) {
        if !self.undo().unwrap().changed_first.is_empty() {
            assert!(self.undo().unwrap().changed_first.is_empty());
        }
    }

    /// All that is in the workspace, with all that a restore must give back.
    pub fn picture(&self) -> Picture {
        picture(&self.workspace, true)
    }
}

pub type Picture = BTreeMap<PathBuf, String>;

pub fn picture(root: &Path, with_folder_times: bool) -> Picture {
    let (mut found, mut pending) = (Picture::new(), vec![root.to_owned()]);
    while let Some(folder) = pending.pop() {
        for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
            if entry.file_name().as_bytes().starts_with(format!("{TRASH_PREFIX}-").as_bytes()) {
                continue;
            }
            let (path, meta) = (entry.path(), entry.metadata().unwrap());
            let content = if meta.is_file() { fs::read(&path).unwrap() } else { Vec::new() };
            let content = std::hash::BuildHasher::hash_one(
                &std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::new(),
                content,
            );
            let mut note = [0; 8];
            let _ = rustix::fs::lgetxattr(&path, "user.note", &mut note);
            let time = (with_folder_times || !meta.is_dir()).then(|| (meta.mtime(), meta.mtime_nsec()));
            let (owner, target) = ((meta.uid(), meta.gid()), fs::read_link(&path).ok());
            let text = format!(
                "{:o} {owner:?} {} {time:?} {target:?} {content:x} {note:?}",
                meta.mode(),
                meta.nlink()
            );
            found.insert(path.strip_prefix(root).unwrap().to_owned(), text);
            pending.extend(meta.is_dir().then_some(path));
        }
    }
    found
}

/// Does to the workspace what the overlay does for a command.
pub struct Command {
    pub batch: Batch,
    workspace: PathBuf,
}

impl Command {
    pub fn target<T>(&self, path: impl AsRef<Path>, act: impl FnOnce(DirEntryRef<'_>) -> T) -> T {
        let path = self.workspace.join(path);
        let folder =
            rustix::fs::open(path.parent().unwrap(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).unwrap();
        let (name, stat) = (path.file_name().unwrap().as_bytes(), rustix::fs::lstat(&path).unwrap());
        act(DirEntryRef { folder: folder.as_fd(), name, path: path.as_os_str().as_bytes(), stat: &stat })
    }

    pub fn delete(&self, path: impl AsRef<Path>) -> Result<Option<Token>> {
        self.target(path, |target| self.batch.delete(target))
    }

    pub fn rm_rf(&self, path: impl AsRef<Path>) {
        let path = self.workspace.join(path);
        if path.symlink_metadata().unwrap().is_dir() {
            self.empty(&path);
        }
        self.delete(path).unwrap();
    }

    pub fn empty(&self, folder: impl AsRef<Path>) {
        let entries: Vec<_> =
            fs::read_dir(self.workspace.join(folder)).unwrap().map(Result::unwrap).collect();
        for entry in
            entries.iter().filter(|entry| !entry.file_name().as_bytes().starts_with(TRASH_PREFIX.as_bytes()))
        {
            self.rm_rf(entry.path());
        }
    }

    pub fn made(&self, path: &str) {
        self.target(path, |target| self.batch.made(target.path, target.stat));
    }

    pub fn mkdir(&self, path: &str) {
        fs::create_dir(self.workspace.join(path)).unwrap();
        self.made(path);
    }

    /// As the shell's `>` does.
    pub fn try_write(&self, path: &str, text: &str) -> Result<()> {
        let full = self.workspace.join(path);
        let Ok(file) = rustix::fs::open(&full, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) else {
            fs::write(full, text).unwrap();
            self.made(path);
            return Ok(());
        };
        self.target(path, |target| {
            self.batch.before(Intent::Truncate, file.as_fd(), target.path, target.stat)
        })?;
        fs::write(full, text).unwrap();
        Ok(())
    }

    pub fn write(&self, path: &str, text: &str) {
        self.try_write(path, text).unwrap();
    }

    pub fn rename_over(&self, from: &str, to: &str) -> Result<Option<Token>> {
        let rename = || rustix::fs::rename(self.workspace.join(from), self.workspace.join(to));
        let stat = rustix::fs::lstat(self.workspace.join(from)).ok();
        let token = self.target(to, |target| self.batch.replace(target, rename))?;
        self.renamed(from, stat, to);
        Ok(token)
    }

    pub fn rename(&self, from: &str, to: &str) {
        let stat = rustix::fs::lstat(self.workspace.join(from)).ok();
        fs::rename(self.workspace.join(from), self.workspace.join(to)).unwrap();
        self.renamed(from, stat, to);
    }

    fn renamed(&self, from: &str, stat: Option<rustix::fs::Stat>, to: &str) {
        let [from, to] = [from, to].map(|path| self.workspace.join(path));
        let from = Renamed { path: from.as_os_str().as_bytes(), stat: stat.as_ref(), is_kept: true };
        self.batch.renamed(
            from,
            Renamed { path: to.as_os_str().as_bytes(), stat: None, is_kept: true },
            false,
        );
    }

    /// As an editor or git saves a file.
    pub fn save(&self, path: &str, text: &str) {
        self.write(&format!("{path}.lock"), text);
        self.rename_over(&format!("{path}.lock"), path).unwrap();
    }
}
