//! What a client says about a command, and what it hears back. `sessions.proto` describes each field.

use crate::SessionRequest;

#[derive(Debug, Clone, Default)]
pub struct CommandRequest {
    pub session_id: String,
    pub program: Vec<u8>,
    pub argv: Vec<Vec<u8>>,
    pub caller: Option<ClientState>,
    /// The command stands in for its caller: it has no default timeout, and is never a builtin.
    pub in_place: bool,
    pub create: Option<SessionRequest>,
    pub working_dir: Vec<u8>,
    pub environment: Vec<Vec<u8>>,
    pub timeout_ms: u64,
    pub stdin: Vec<u8>,
    pub max_output_bytes: u64,
    pub include_events: bool,
    pub traceparent: String,
    pub caller_dir: Vec<u8>,
}

/// What a child process would inherit from the client.
#[derive(Debug, Clone, Default)]
pub struct ClientState {
    pub environment: Vec<Vec<u8>>,
    pub directory: Vec<u8>,
    pub umask: u32,
    pub limits: Vec<ResourceLimit>,
    pub ignored_signals: u64,
    pub blocked_signals: u64,
    pub leads_group: bool,
    pub descriptors: Option<PassedDescriptors>,
    pub niceness: u32,
    pub cpus: Vec<u8>,
}

#[derive(Debug, Clone, Copy)]
pub struct ResourceLimit {
    pub resource: u32,
    pub soft: u64,
    pub hard: u64,
}

#[derive(Debug, Clone)]
pub struct PassedDescriptors {
    pub numbers: Vec<u32>,
    pub terminal: Option<PassedTerminal>,
}

#[derive(Debug, Clone)]
pub struct PassedTerminal {
    pub numbers: Vec<u32>,
    pub foreground: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum CommandInput {
    Signal { number: u32, group: bool },
    Resume { foreground: bool },
}

#[derive(Debug)]
pub enum CommandOutput {
    Started { command_id: String, session_id: String, pid: u32 },
    Data { stream: u32, data: Vec<u8> },
    Stopped { signal: u32 },
    Note(String),
    Exit(Box<CommandResult>),
}

#[derive(Debug, Default)]
pub struct CommandResult {
    pub code: u32,
    pub signal: u32,
    /// Lines for the user about refusals.
    pub note: String,
    /// A line for the user about any outcome other than `Finished`.
    pub error: String,
    pub outcome: CommandOutcome,
    pub command_id: String,
    pub session_id: String,
    pub duration_ms: u64,
    pub cpu_user_ms: u64,
    pub cpu_system_ms: u64,
    pub memory_peak_kb: u64,
    pub stdout_total_bytes: u64,
    pub stderr_total_bytes: u64,
    pub denials: Vec<Denial>,
    pub events: Vec<String>,
    pub counts: Option<EventCounts>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum CommandOutcome {
    #[default]
    Finished,
    Denied,
    NotStarted,
    TimedOut,
    Killed,
    NoSession,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Denial {
    pub operation: String,
    pub target: String,
    pub rule: String,
    pub message: String,
    pub source: String,
    pub approval: bool,
    pub approval_timed_out: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct EventCounts {
    pub file: u64,
    pub network: u64,
    pub blocked: u64,
    pub other: u64,
}

impl CommandResult {
    /// `error` without our name and the line's end.
    pub fn cause(&self) -> &str {
        self.error.trim_start_matches("agentsh: ").trim_end()
    }
}
