//! Starts a stored session again, as it was or not at all.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use agentsh_audit::EventKind;
use agentsh_broker::Identity;
use agentsh_policy::{Notice, presets};

use super::pinned::Resumption;
use super::record::{Creation, Exported, SessionFile, config_path};
use super::store::{Stored, StoredState};
use super::{Engine, LifecycleLock, Peer, StartKind};
use crate::command::CommandRequest;
use crate::config::{Config, Mode, ModeChoice};
use crate::session::Session;
use crate::{Error, places};

/// What a session starts from when it is not new.
pub(super) struct Resumed {
    pub record: SessionFile,
    pub exported: Exported,
    /// The daemon's, held to the session's own policy and mode.
    pub config: Config,
    pub resumption: Resumption,
}

/// Why a session is being resumed.
#[derive(Clone, Copy)]
pub(super) enum ResumeCause<'a> {
    Call,
    Command(&'a CommandRequest),
    /// Its owner accepts the policy and the config as they are now.
    Reload,
}

/// Keeps a session in its mode, unless the config now asks for a stronger one.
fn hold_to_mode(config: &mut Config, record: &SessionFile) -> Result<(), Error> {
    let own: Mode = record.mode.parse()?;
    // Nobody chose an implicit session's mode, and an image may carry it to another host. Every mode
    // with brokers enforces every rule.
    let least = if record.creation == Creation::Implicit { own.min(Mode::Landlock) } else { own };
    let may_move = record.creation == Creation::Implicit
        || !own.has_brokers()
        || own < config.minimum_mode
        || config.mode.0.is_some_and(|asked| asked > own);
    if may_move {
        config.minimum_mode = config.minimum_mode.max(least);
        config.mode.0 = config.mode.0.filter(|&asked| asked >= least);
    } else {
        config.mode = ModeChoice(Some(own));
    }
    Ok(())
}

fn hold_to_config(config: &Config, record: &SessionFile) -> Result<(), Error> {
    let own = config.file.as_deref().map(config_path);
    // To remove the usual config is to edit it. Any other may be missing by accident, as after a reboot.
    let is_removed = |file: &Path| {
        let is_in = |folder: &PathBuf| folder.canonicalize().ok().as_deref() == file.parent();
        places::config_dirs().iter().any(is_in) && !file.exists()
    };
    let is_missed = |file: &&Path| Some(*file) != own.as_deref() && !is_removed(file);
    match record.config.as_ref().map(|file| file.path()).filter(is_missed) {
        Some(file) => Err(Error::Conflict(format!(
            "it ran under the config {}, and this daemon has {}; restart the daemon with that `--config`",
            file.display(),
            own.map_or("none".to_owned(), |own| own.display().to_string())
        ))),
        // It may have come from a variable that this daemon lacks.
        None if record.system_dir.is_some() && config.system_policy_dir.is_none() => {
            Err(Error::Conflict(format!(
                "the config no longer sets policies.system_dir, which `agentsh session reload {}` accepts",
                record.id
            )))
        }
        None => Ok(()),
    }
}

/// Keeps the default policy that the session had. Only one that nobody asked for, and that is on
/// the built-in default, moves to a default that the operator has set since.
fn hold_to_default(config: &mut Config, record: &SessionFile) -> Option<Notice> {
    let policy = &record.policy;
    if record.creation == Creation::Implicit && policy.is_built_in() && policy.default == presets::DEFAULT {
        return None;
    }
    let now = std::mem::replace(&mut config.default_policy, policy.default.clone());
    (now != policy.default && !policy.is_named()).then(|| {
        Notice::warning(format!(
            "the default policy is now `{now}`, and session {} resumes under `{}`, which it had",
            record.id, policy.name
        ))
    })
}

fn withheld_notice(record: &SessionFile) -> Option<Notice> {
    let names: Vec<_> = record.withheld.iter().map(|name| name.get().escape_ascii().to_string()).collect();
    (!names.is_empty()).then(|| {
        Notice::warning(format!(
            "session {} resumes without {}: a value that may be a secret is not stored, so export it again",
            record.id,
            names.join(", ")
        ))
    })
}

impl Engine {
    /// The stored session with this id, if `peer` may use it.
    pub(super) fn stored(&self, peer: &Peer, id: &str) -> Option<Stored> {
        self.shared.store.get(id).filter(|stored| peer.may_use_stored(stored.owner))
    }

    /// Resumes the session if it is stored and not running. One that has expired is left alone unless
    /// the call `is_work`. Whether there is such a session is for the call to find out.
    pub async fn wake(self: &Arc<Self>, peer: &Peer, id: &str, is_work: bool) -> Result<(), Error> {
        let is_wanted = || self.stored(peer, id).filter(|stored| is_work || !stored.is_expired());
        if self.find(peer, id).is_ok() || is_wanted().is_none() {
            return Ok(());
        }
        let turn = self.turn().await;
        match is_wanted().filter(|_| self.find(peer, id).is_err()) {
            Some(stored) => self.resume(peer.reader()?, stored, ResumeCause::Call, turn).await.map(drop),
            None => Ok(()),
        }
    }

    pub(super) async fn resume(
        self: &Arc<Self>,
        caller: &Identity,
        stored: Stored,
        why: ResumeCause<'_>,
        turn: LifecycleLock,
    ) -> Result<Arc<Session>, Error> {
        let outcome = self.try_resume(caller, &stored, why, turn).await;
        outcome.map_err(|cause| match cause {
            // Nothing is wrong with the session.
            Error::TooManySessions(_) | Error::NoSession(_) => cause,
            _ => {
                let event = agentsh_audit::Event::new(EventKind::SessionResumeFailed, &stored.id);
                self.log.record(stored.owner, event.with("reason", cause.to_string()));
                Error::NotResumed { id: stored.id, cause: Box::new(cause) }
            }
        })
    }

    async fn try_resume(
        self: &Arc<Self>,
        caller: &Identity,
        stored: &Stored,
        why: ResumeCause<'_>,
        turn: LifecycleLock,
    ) -> Result<Arc<Session>, Error> {
        let mut record = match &stored.content {
            StoredState::Whole(record) => SessionFile::clone(record),
            StoredState::Damaged(damage, _) => return Err(Error::Conflict(damage.to_string())),
        };
        let engine = self.refreshed().await?;
        let mut config = engine.config.clone();
        let is_reload = matches!(why, ResumeCause::Reload);
        if !is_reload {
            hold_to_config(&config, &record)?;
        }
        hold_to_mode(&mut config, &record)?;
        let mut notices = Vec::from_iter(hold_to_default(&mut config, &record));
        // Groups are not stored, so that one which the owner has left does not come back.
        let owner = if caller.uid == record.owner { caller.clone() } else { crate::identity(record.owner) };

        let mut request = record.request();
        let exported = match stored.variables.as_deref() {
            Some((environment, exported)) => {
                request.environment.clone_from(environment);
                exported.clone()
            }
            None => {
                notices.extend(withheld_notice(&record));
                record.exported()
            }
        };
        // Its workspace was only where some shell happened to start. The policy stays.
        if let ResumeCause::Command(start) = why
            && record.creation == Creation::Implicit
            && caller.uid == record.owner
            && !record.workspace.path().is_dir()
        {
            request.workspace = engine.unnamed_request(caller, start).workspace;
            request.project_root.clear();
            record.directory = record.workspace.clone();
        }
        let resumption = Resumption::new(&record, is_reload, notices);
        engine
            .start(
                &owner,
                request,
                StartKind::Resumed(Box::new(Resumed { record, exported, config, resumption })),
                turn,
            )
            .await
    }
}
