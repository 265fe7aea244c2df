//! The `sandbox.fuse` section of the config. The trash is set up here whether or not FUSE is on.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use agentsh_base::size::parse_size;
use agentsh_policy::ValueError;
use agentsh_policy::yaml::{Flag, Inert, Span, Spanned, Word, keyword};
use agentsh_quarantine::{Settings, state_dir};

agentsh_policy::sections! {
    #[derive(Debug, Clone)]
    pub struct FuseConfig {
        /// Unset, the overlay is mounted only for a session that needs it.
        pub enabled: Option<Word<Flag>>,
        /// The host may get FUSE only later, so its absence is no fault.
        pub deferred: Word<Flag>,
        audit: TrashConfig,
        mount_base_dir: Inert,
        deferred_marker_file: Inert,
        deferred_enable_command: Inert,
        entry_timeout: Inert,
        attr_timeout: Inert,
        negative_timeout: Inert,
        max_readahead: Inert,
        async_read: Inert,
        writeback_cache: Inert,
        event_batch_size: Inert,
        event_batch_delay: Inert,
    }

    #[derive(Debug, Clone)]
    struct TrashConfig {
        trash_path: Option<Spanned<PathBuf>>,
        ttl: Option<Word<Span>>,
        quota: Option<Word<Size>>,
        mode: Option<Word<DeleteMode>>,
        enabled: Inert,
        strict_on_audit_failure: Inert,
        max_event_queue: Inert,
        hash_small_files_under: Inert,
    }
}

#[derive(Debug, Clone, Copy)]
struct Size(u64);

agentsh_policy::scalars!(Size, DeleteMode);

impl FromStr for Size {
    type Err = agentsh_base::size::SizeError;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        parse_size(word).map(Self)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum DeleteMode {
    Monitor,
    SoftDelete,
}

impl FromStr for DeleteMode {
    type Err = ValueError;

    fn from_str(word: &str) -> Result<Self, ValueError> {
        if ["soft_block", "strict"].contains(&word) {
            return Err(ValueError::unsupported("", word, " mode; deny deletes with a file rule instead"));
        }
        keyword("mode", word, &[("monitor", Self::Monitor), ("soft_delete", Self::SoftDelete)])
    }
}

impl FuseConfig {
    /// Returns the line, name and reason of each key that has no effect.
    pub fn settle(&mut self) -> Vec<(u64, &'static str, &'static str)> {
        const LATE: &str = "each new session tries to mount";
        const FIXED: &str = "the overlay sets its own caches";
        let audit = &mut self.audit;
        let relative = audit
            .trash_path
            .take_if(|path| path.value.is_relative())
            .map(|path| (path.line, "sandbox.fuse.audit.trash_path", "only an absolute path is used"));
        let keys = [
            (
                "sandbox.fuse.mount_base_dir",
                &self.mount_base_dir,
                "the overlay is mounted over the workspace",
            ),
            ("sandbox.fuse.deferred_marker_file", &self.deferred_marker_file, LATE),
            ("sandbox.fuse.deferred_enable_command", &self.deferred_enable_command, LATE),
            ("sandbox.fuse.entry_timeout", &self.entry_timeout, FIXED),
            ("sandbox.fuse.attr_timeout", &self.attr_timeout, FIXED),
            ("sandbox.fuse.negative_timeout", &self.negative_timeout, FIXED),
            ("sandbox.fuse.max_readahead", &self.max_readahead, FIXED),
            ("sandbox.fuse.async_read", &self.async_read, FIXED),
            ("sandbox.fuse.writeback_cache", &self.writeback_cache, FIXED),
            ("sandbox.fuse.event_batch_size", &self.event_batch_size, "all events share one queue"),
            ("sandbox.fuse.event_batch_delay", &self.event_batch_delay, "all events share one queue"),
            ("sandbox.fuse.audit.enabled", &audit.enabled, "what goes to the trash is always logged"),
            (
                "sandbox.fuse.audit.strict_on_audit_failure",
                &audit.strict_on_audit_failure,
                "a delete always fails if the trash cannot take the file",
            ),
            ("sandbox.fuse.audit.max_event_queue", &audit.max_event_queue, "all events share one queue"),
            (
                "sandbox.fuse.audit.hash_small_files_under",
                &audit.hash_small_files_under,
                "files are moved, not hashed",
            ),
        ];
        let set = keys.into_iter().filter_map(|(key, value, why)| Some((value.as_ref()?.line, key, why)));
        set.chain(relative).collect()
    }

    /// The trash of this user. In one that the config names, each user has a folder.
    pub fn trash(&self, uid: u32) -> Settings {
        let usual = Settings::in_state(&state_dir(uid, None));
        Settings {
            home: self.trash_path().map_or(usual.home, |path| path.join(uid.to_string())),
            ttl: self.audit.ttl.map_or(usual.ttl, |ttl| ttl.0.0),
            quota: self.audit.quota.map_or(usual.quota, |quota| quota.0.0),
        }
    }

    pub fn trash_path(&self) -> Option<&Path> {
        self.audit.trash_path.as_ref().map(|path| path.value.as_path())
    }

    /// The operator expects every delete in the workspace to be soft.
    pub fn expects_soft_delete(&self) -> bool {
        self.audit.mode.is_some_and(|mode| mode.0 == DeleteMode::SoftDelete)
    }
}
