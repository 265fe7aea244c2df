//! `agentsh session`, `kill` and `output`.

use std::io::Write;
use std::path::{Path, PathBuf};

use agentsh_api::envelope::session as describe;
use agentsh_api::{from_struct, proto, to_struct};
use agentsh_policy::Notice;
use agentsh_session::{Reloaded, SessionInfo, SessionRequest, default_workspace};
use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use crate::args::{DaemonArgs, OutputArgs, SessionAction};
use crate::{print, print_json};

pub fn absolute(path: &Path) -> Result<Vec<u8>> {
    Ok(std::path::absolute(path)
        .with_context(|| format!("cannot find {}", path.display()))?
        .into_os_string()
        .into_encoded_bytes())
}

pub fn all_absolute(paths: &[PathBuf]) -> Result<Vec<Vec<u8>>> {
    paths.iter().map(|path| absolute(path)).collect()
}

/// A session in `workspace`, for a caller with this process's environment.
pub fn request(workspace: &Path, policy: &str) -> Result<SessionRequest> {
    // Only what is spelled like a file is one: a file that a session left behind must not come to
    // stand for a preset.
    let is_file = policy.contains('/')
        || ((policy.ends_with(".yml") || policy.ends_with(".yaml")) && Path::new(policy).exists());
    let policy = if is_file {
        String::from_utf8(absolute(Path::new(policy))?).context("the policy's path is not UTF-8")?
    } else {
        policy.to_owned()
    };
    Ok(SessionRequest {
        workspace: absolute(workspace)?,
        policy,
        environment: crate::environment(),
        ..Default::default()
    })
}

pub fn manage(daemon: &DaemonArgs, action: SessionAction) -> Result<()> {
    match action {
        SessionAction::Create { workspace, add_dir, policy, real_paths, review, json } => {
            let request = request(&workspace.unwrap_or_else(default_workspace), &policy)?;
            let added_folders = all_absolute(&add_dir)?;
            let request = SessionRequest { real_paths, review, added_folders, ..request };
            let session = daemon.call_on(daemon.connect_or_start()?, async |mut client| {
                client.create_session(proto::CreateSessionRequest::from(request)).await
            })?;
            let session = SessionInfo::from(session);
            warn(&session.notices);
            if !session.selected && crate::shim::is_installed() {
                say!(
                    "your shells stay in the session that was chosen for them; `agentsh session use {}` moves them",
                    session.id
                );
            }
            if json { print_json(&describe(&session)) } else { out!("Session {} started", session.id) }
        }
        SessionAction::List { all, .. } => {
            let list = daemon.call(async |mut client| client.list_sessions(proto::Empty {}).await)?;
            let sessions = list.sessions.into_iter().chain(list.expired.into_iter().filter(|_| all));
            print_json(&sessions.map(|it| describe(&it.into())).collect::<Vec<_>>())
        }
        SessionAction::Use { id } => {
            let session = daemon.call_on(daemon.connect_or_start()?, async |mut client| {
                client.select_session(proto::SessionRef { id }).await
            })?;
            out!("Shells now run in session {}, under {}", session.id, session.policy)
        }
        SessionAction::Info { id, .. } => {
            let session =
                daemon.call(async |mut client| client.get_session(proto::SessionRef { id }).await)?;
            print_json(&describe(&session.into()))
        }
        SessionAction::Reload { id } => {
            let reloaded =
                daemon.call(async |mut client| client.reload_session(proto::SessionRef { id }).await)?;
            let reloaded = Reloaded::from(reloaded);
            warn(&reloaded.notices);
            let listed =
                |keys: &[String]| if keys.is_empty() { "nothing".to_owned() } else { keys.join(", ") };
            out!(
                "applied: {}\nneeds a new session: {}",
                listed(&reloaded.applied),
                listed(&reloaded.needs_new_session)
            )
        }
        SessionAction::Update { id, add_dir, cwd, set_env, unset_env } => {
            let split = |entry: &String| {
                let (name, value) =
                    entry.split_once('=').with_context(|| format!("--set-env {entry} has no `=`"))?;
                Ok((name.to_owned(), value.into()))
            };
            let env: Map<String, Value> = set_env.iter().map(split).collect::<Result<_>>()?;
            let folders =
                all_absolute(&add_dir)?.into_iter().map(String::from_utf8).collect::<Result<Vec<_>, _>>();
            let folders = folders.context("the path of an added folder is not UTF-8")?;
            let patch =
                json!({ "id": id, "cwd": cwd, "env": env, "unset": unset_env, "added_folders": folders });
            let patch = to_struct(patch);
            print_json(&from_struct(
                daemon.call_untyped(async |mut client| client.patch_session(patch).await)?,
            ))
        }
        SessionAction::Destroy { id } => {
            daemon.call_on(daemon.connect_or_start()?, async |mut client| {
                client.destroy_session(proto::SessionRef { id }).await
            })?;
            print("ok")
        }
    }
}

pub fn kill(daemon: &DaemonArgs, session_id: String, command_id: String) -> Result<()> {
    daemon.call(async |mut client| client.kill(proto::KillRequest { session_id, command_id }).await)?;
    print("ok")
}

pub fn output(daemon: &DaemonArgs, args: OutputArgs) -> Result<()> {
    let OutputArgs { session, command, stream, mut offset, limit } = args;
    let end = offset.saturating_add(limit);
    while offset < end {
        // As text, because a message's numbers are floats.
        let (from, count) = (offset.to_string(), (end - offset).to_string());
        let asked = json!({ "session_id": session, "command_id": command, "stream": stream, "offset": from, "limit": count });
        let page = daemon.call_untyped(async |mut client| client.output_chunk(to_struct(asked)).await)?;
        let page = Value::from(from_struct(page));
        let bytes = match page["data_base64"].as_str() {
            Some(encoded) => BASE64_STANDARD.decode(encoded)?,
            None => page["data"].as_str().unwrap_or_default().into(),
        };
        std::io::stdout().write_all(&bytes)?;
        offset += bytes.len() as u64;
        if page["has_more"] != true {
            if page["truncated"] == true {
                say!("warning: the rest of the {} bytes was not kept", page["total_bytes"]);
            }
            break;
        }
    }
    Ok(())
}

pub fn warn(notices: &[Notice]) {
    notices.iter().filter(|notice| !notice.routine).for_each(|notice| say!("warning: {}", notice.text));
}
