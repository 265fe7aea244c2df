//! What a client asks of a session, and is told about one. `sessions.proto` describes each field.

use agentsh_policy::Notice;

#[derive(Debug, Clone, Default)]
pub struct SessionRequest {
    pub id: String,
    pub workspace: Vec<u8>,
    pub policy: String,
    pub environment: Vec<Vec<u8>>,
    pub real_paths: bool,
    pub project_root: Vec<u8>,
    pub review: bool,
    pub added_folders: Vec<Vec<u8>>,
}

#[derive(Debug, Clone, Default)]
pub struct SessionInfo {
    pub id: String,
    pub state: String,
    pub created_at: String,
    pub workspace: String,
    pub policy: String,
    pub cwd: String,
    pub owner: u32,
    pub mode: String,
    pub layers: Vec<String>,
    pub notices: Vec<Notice>,
    pub commands: Vec<String>,
    pub project_root: String,
    pub proxy_url: String,
    pub selected: bool,
    pub added_folders: Vec<String>,
}

/// The top-level keys of the policy that have changed.
#[derive(Debug, Default)]
pub struct Reloaded {
    pub applied: Vec<String>,
    pub needs_new_session: Vec<String>,
    pub notices: Vec<Notice>,
}
