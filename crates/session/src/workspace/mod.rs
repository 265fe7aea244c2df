//! A session's workspace: its overlay and its trash.

mod config;
mod mount;
mod trash;

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use agentsh_base::path::bytes;
use agentsh_broker::{Callers, Identity, Mount};
use agentsh_overlay::Overlay;
use agentsh_ownership::{HeldChanges, Ledger, Tracker};
use agentsh_policy::files::{Anyone, Ops};
use agentsh_policy::{Decision, Policy};
use agentsh_quarantine::{Batches, Trash};
use agentsh_supervisor::Helpers;

pub use self::config::FuseConfig;
pub(crate) use self::mount::{Mounting, may_mount, start_with_view};
pub use self::trash::{list_trash, restore};
use crate::Error;
use crate::config::Config;

pub(crate) struct SessionFiles {
    overlay: Option<Arc<Overlay>>,
    trash: Arc<Trash>,
    /// The file broker's. The overlay has its own.
    pub batches: Arc<Batches>,
    pub holds_changes: bool,
}

/// What the sandbox is to be started with.
pub(crate) struct Prepared {
    pub helpers: Helpers,
    pub mount: Option<Mount>,
    /// The overlay's own root, for Landlock.
    pub top: Option<OwnedFd>,
    pub shows_trash: Option<(u64, u64)>,
}

/// The session that a workspace is for.
#[derive(Clone)]
pub(crate) struct WorkspaceSpec {
    pub id: String,
    pub owner: Identity,
    pub folder: PathBuf,
    pub policy: Arc<Policy>,
    pub callers: Arc<Callers>,
    pub real_paths: bool,
    pub review: bool,
}

impl SessionFiles {
    pub fn new(config: &Config, spec: &WorkspaceSpec, overlay: Option<Arc<Overlay>>) -> Result<Self, Error> {
        let example = bytes(&spec.folder.join("#any"));
        let rule = spec.policy.files.decide(&example, Ops::UNLINK, &Anyone);
        if config.fuse.expects_soft_delete() && rule.permits() && rule.decision != Decision::SoftDelete {
            return Err(Error::Unsupported(format!(
                "sandbox.fuse.audit.mode is `soft_delete`, but rule {} ({}) deletes for good; give the policy a `soft_delete` rule ahead of it",
                rule.name, rule.origin
            )));
        }
        let trash = Trash::new(config.fuse.trash(spec.owner.uid));
        let batches = Arc::new(Batches::new(Arc::clone(&trash)));
        Ok(Self { overlay, trash, batches, holds_changes: spec.review })
    }

    /// For a session that has no overlay.
    pub fn prepare_plain(&self, spec: &WorkspaceSpec, helpers: Helpers) -> Result<Prepared, Error> {
        let keeps = spec.policy.files.has(Decision::SoftDelete);
        let look =
            || (keeps && self.trash.would_lie_in(&spec.folder)).then(|| spec.folder.metadata()).transpose();
        let inside = crate::policies::as_user(&spec.owner, look).map_err(Error::io("find the trash"))?;
        let shows_trash = inside.map(|folder| (folder.dev(), folder.ino()));
        Ok(Prepared { helpers, mount: None, top: None, shows_trash })
    }

    /// The record of which files are the session's own.
    pub fn tracker(&self, spec: &WorkspaceSpec) -> Tracker {
        let folder = self.overlay.as_ref().and_then(|overlay| overlay.held_folder());
        let held =
            folder.map(|folder| HeldChanges { workspace: bytes(&spec.folder), folder: folder.to_vec() });
        let state = agentsh_quarantine::state_dir(spec.owner.uid, None);
        Tracker::new(Arc::clone(&spec.policy), Ledger::new(&state, held))
    }

    /// Makes what has been edited outside show inside.
    pub async fn refresh(&self) {
        if let Some(overlay) = self.overlay.clone().filter(|overlay| overlay.may_be_stale()) {
            let _ = tokio::task::spawn_blocking(move || overlay.refresh()).await;
        }
    }

    /// For a session whose processes are gone.
    pub fn close(&self) {
        self.overlay.iter().filter(|_| self.holds_changes).for_each(|overlay| overlay.close());
    }
}
