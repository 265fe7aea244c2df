//! The command line. The comments here are its help text.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use agentsh_api::envelope::EventDetail;
use agentsh_session::config::ModeChoice;
use clap::{Args, Parser, Subcommand, ValueEnum};

/// Governs what an AI agent may run, touch and reach inside its Linux sandbox.
#[derive(Parser)]
#[command(name = "agentsh", version)]
pub struct Cli {
    #[command(flatten)]
    pub daemon: DaemonArgs,
    #[command(subcommand)]
    pub command: Verb,
}

#[derive(Args)]
#[command(next_help_heading = "Reaching the daemon")]
pub struct DaemonArgs {
    /// The daemon's socket, as unix:///PATH. A loopback address means this machine's daemon
    #[arg(long, global = true, env = "AGENTSH_SERVER", value_name = "ADDRESS")]
    pub server: Option<String>,
    /// How long to wait for an answer. It does not limit a running command
    #[arg(long, global = true, env = "AGENTSH_CLIENT_TIMEOUT", default_value = "30s", value_parser = humantime::parse_duration)]
    pub client_timeout: Duration,
    /// Accepted from scripts written for other daemons: this one is always called with gRPC on its
    /// socket, and knows its callers by their user id
    #[arg(long, global = true, hide = true, value_parser = ["http", "grpc"])]
    transport: Option<String>,
    #[arg(long, global = true, hide = true)]
    grpc_addr: Option<String>,
    #[arg(long, global = true, hide = true)]
    pub api_key: Option<String>,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Run one command under a policy, with no daemon
    #[command(visible_alias = "wrap")]
    Run(RunArgs),
    /// Run the daemon
    Server(ServerArgs),
    /// Create, inspect and destroy the daemon's sessions
    #[command(subcommand)]
    Session(SessionAction),
    /// Run a command in one of the daemon's sessions
    Exec(ExecArgs),
    /// As root and outside any session, run a command that is logged and not confined
    Admin {
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// End a command and all its descendants
    Kill { session: String, command: String },
    /// Print more of the output of a command whose JSON result was cut short
    Output(OutputArgs),
    /// Fetch a URL, with the usual options of curl or wget
    Fetch {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Read the audit log
    #[command(subcommand)]
    Events(EventsAction),
    /// Write, check, test and compare policies
    #[command(subcommand)]
    Policy(PolicyAction),
    /// Show what a session did, as text, Markdown or one HTML page
    Report(crate::report::ReportArgs),
    /// List and answer the questions of `approve` rules
    #[command(subcommand)]
    Approve(crate::approve::ApproveAction),
    /// Check packages without installing them
    #[command(subcommand)]
    Packages(crate::packages::PackagesAction),
    /// List, accept and forget the pinned definitions of MCP tools
    #[command(subcommand)]
    Mcp(crate::mcp::McpAction),
    /// Explain the latest refusals, and show the smallest rule that would allow each
    Why(crate::why::WhyArgs),
    /// Check the signed audit log
    #[command(subcommand)]
    Audit(crate::audit::AuditAction),
    /// List, restore and purge what sessions have deleted or replaced
    #[command(subcommand)]
    Trash(crate::recovery::TrashAction),
    /// List the steps that changed a workspace, with what each created, changed and deleted
    Changes(crate::recovery::ChangesArgs),
    /// Bring back all that the last step deleted, overwrote or renamed
    Undo(crate::recovery::UndoArgs),
    /// Save the state of a workspace, and go back to it
    #[command(subcommand)]
    Checkpoint(crate::recovery::CheckpointAction),
    /// Settle the changes that a session with --review has held aside
    #[command(subcommand)]
    Review(crate::recovery::ReviewAction),
    /// Copy stdin to stdout with its secrets masked, as a session's output would be
    Redact(crate::redact::RedactArgs),
    /// Put the shim in place of sh and bash, or take it away
    #[command(subcommand)]
    Shim(ShimAction),
    /// Show the hosts that `registries:` in a network rule stands for
    Registries(RegistriesArgs),
    /// Try each layer on this host, and say what works
    Detect(DetectArgs),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command into a folder
    #[command(hide = true)]
    ManPages { folder: PathBuf },
}

#[derive(Subcommand)]
pub enum PolicyAction {
    #[command(flatten)]
    Written(crate::policy::WrittenAction),
    #[command(flatten)]
    Recorded(crate::learn::LearnAction),
}

#[derive(Args, Default)]
pub struct RunArgs {
    /// A preset, a policy in the policy folder, or a file [default: agent-default]
    #[arg(long, value_name = "NAME|FILE")]
    pub policy: Option<String>,
    /// The profile of a coding agent, such as claude, codex or gemini, or `none` [default: by the program]
    #[arg(long, value_name = "NAME")]
    pub agent: Option<String>,
    /// The folder that /workspace means in rules [default: the root of the current project]
    #[arg(long, alias = "root", value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// Treat this folder as the workspace too
    #[arg(long, value_name = "DIR")]
    pub add_dir: Vec<PathBuf>,
    /// auto, full, landlock, ptrace, landlock-only or minimal
    #[arg(long)]
    pub mode: Option<ModeChoice>,
    /// Hold all changes to the workspace aside, until `agentsh review` settles them
    #[arg(long)]
    pub review: bool,
    #[arg(long, env = "AGENTSH_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Refuse only secrets and changes to agentsh, and report what else the policy would have refused
    #[arg(long)]
    pub audit: bool,
    /// Print that report as JSON; the command's stdout goes to stderr
    #[arg(long, requires = "audit")]
    pub json: bool,
    /// Print no warnings, and no notes about refusals
    #[arg(long, short)]
    pub quiet: bool,
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct ServerArgs {
    /// [default: config.yaml or config.yml in ~/.config/agentsh, then in /etc/agentsh]
    #[arg(long, env = "AGENTSH_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Start it in the background, and return once it is listening
    #[arg(long)]
    pub detach: bool,
}

#[derive(Subcommand)]
pub enum SessionAction {
    /// Start a session, and print its id
    Create {
        /// The folder that /workspace means in rules [default: the root of the current project]
        #[arg(long, value_name = "DIR")]
        workspace: Option<PathBuf>,
        /// Treat this folder as the workspace too
        #[arg(long, value_name = "DIR")]
        add_dir: Vec<PathBuf>,
        /// A preset, a policy in the daemon's policy folder, or a file
        #[arg(long, default_value = "default", value_name = "NAME|FILE")]
        policy: String,
        /// Call the workspace by its own path, and allow working folders outside it
        #[arg(long)]
        real_paths: bool,
        /// Hold all changes to the workspace aside, until `agentsh review` settles them
        #[arg(long)]
        review: bool,
        #[arg(long)]
        json: bool,
    },
    /// Print your sessions as JSON
    List {
        /// Also those that a timeout has ended, and that their next command resumes
        #[arg(long)]
        all: bool,
        #[arg(long, hide = true)]
        json: bool,
    },
    /// Print one session as JSON
    Info {
        id: String,
        #[arg(long, hide = true)]
        json: bool,
    },
    /// Send your shells to this session, unless they name another
    Use { id: String },
    /// Put a running session under the command and network rules that its policy has now
    Reload { id: String },
    /// Change the folders and variables that a session's later commands get
    Update {
        id: String,
        /// Treat this folder as the workspace too. The session must have nothing running
        #[arg(long, value_name = "DIR")]
        add_dir: Vec<PathBuf>,
        #[arg(long, value_name = "DIR")]
        cwd: Option<String>,
        #[arg(long, value_name = "NAME=VALUE")]
        set_env: Vec<String>,
        #[arg(long, value_name = "NAME")]
        unset_env: Vec<String>,
    },
    /// End a session and all its processes, for good
    #[command(visible_alias = "stop")]
    Destroy { id: String },
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ExecFormat {
    Shell,
    Json,
}

#[derive(Args)]
pub struct OutputArgs {
    pub session: String,
    pub command: String,
    #[arg(long, default_value = "stdout", value_parser = ["stdout", "stderr"])]
    pub stream: String,
    /// How many bytes to skip
    #[arg(long, default_value_t = 0)]
    pub offset: u64,
    /// The most bytes to print
    #[arg(long, default_value_t = 65_536, value_parser = clap::value_parser!(u64).range(1..))]
    pub limit: u64,
}

#[derive(Args)]
pub struct ExecArgs {
    /// The session. AGENTSH_SESSION_ID outranks it; with neither, the one that you created or chose last
    pub session: Option<String>,
    #[arg(long, env = "AGENTSH_OUTPUT", default_value = "shell", ignore_case = true)]
    pub output: ExecFormat,
    /// Which events the JSON holds: all, summary, blocked or none [default: summary]
    #[arg(long, env = "AGENTSH_EVENTS")]
    pub events: Option<EventDetail>,
    /// End the command after this long [default: the policy's command_timeout, or 5m]
    #[arg(long, value_parser = humantime::parse_duration)]
    pub timeout: Option<Duration>,
    /// The whole request as JSON, in place of a command
    #[arg(long, value_name = "REQUEST", conflicts_with = "command")]
    pub json: Option<String>,
    /// Shell output always streams
    #[arg(long, hide = true)]
    stream: bool,
    /// A caller that has a terminal always gets a pty
    #[arg(long, hide = true)]
    pty: bool,
    /// What the program sees as its name
    #[arg(long)]
    pub argv0: Option<OsString>,
    /// Read the session's id from this file
    #[arg(long, value_name = "FILE")]
    pub session_file: Option<PathBuf>,
    /// The workspace, if the session has to be created [default: the root of the current project]
    #[arg(long, env = "AGENTSH_SESSION_ROOT", value_name = "DIR")]
    pub root: Option<PathBuf>,
    /// Its ${PROJECT_ROOT} [default: the nearest project at or above the workspace]
    #[arg(long, value_name = "DIR")]
    pub project_root: Option<PathBuf>,
    /// Take its workspace for its project root
    #[arg(long)]
    pub no_detect_root: bool,
    /// Create it with real paths
    #[arg(long)]
    pub real_paths: bool,
    #[arg(last = true, required_unless_present = "json")]
    pub command: Vec<OsString>,
}

#[derive(Subcommand)]
pub enum EventsAction {
    /// Print the events that match, as a JSON array
    Query(Box<QueryArgs>),
    /// Print events as they happen, one JSON object a line
    Tail {
        /// Only this session's, from its beginning
        session: Option<String>,
        #[command(flatten)]
        source: SourceArgs,
    },
}

#[derive(Args)]
pub struct SourceArgs {
    /// Read the database, and do not ask the daemon
    #[arg(long)]
    pub direct_db: bool,
    /// Read only this database
    #[arg(long, value_name = "FILE")]
    pub db_path: Option<PathBuf>,
    /// The config that says where the database is
    #[arg(long, env = "AGENTSH_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(Args)]
pub struct QueryArgs {
    #[arg(long, value_name = "ID")]
    pub session: Option<String>,
    #[arg(long, value_name = "ID")]
    pub command: Option<String>,
    /// Event types, with commas between them
    #[arg(long = "type", value_delimiter = ',')]
    pub types: Vec<String>,
    #[arg(long, ignore_case = true, value_parser = ["allow", "deny", "audit", "approve", "redirect", "soft_delete", "absorb"])]
    pub decision: Option<String>,
    /// A time (RFC 3339) or an age such as 10m
    #[arg(long, value_parser = agentsh_api::parse_time)]
    pub since: Option<String>,
    #[arg(long, value_parser = agentsh_api::parse_time)]
    pub until: Option<String>,
    /// An SQL LIKE pattern, such as %.env
    #[arg(long, value_name = "PATTERN")]
    pub path_like: Option<String>,
    #[arg(long, value_name = "PATTERN")]
    pub domain_like: Option<String>,
    /// The same, over the event's whole JSON
    #[arg(long, value_name = "PATTERN")]
    pub text_like: Option<String>,
    #[arg(long, default_value_t = 200)]
    pub limit: usize,
    #[arg(long, default_value_t = 0)]
    pub offset: usize,
    #[arg(long, default_value = "desc", value_parser = ["asc", "desc"])]
    pub order: String,
    #[command(flatten)]
    pub source: SourceArgs,
}

#[derive(Subcommand)]
pub enum ShimAction {
    /// Keep each shell as NAME.real, and put the shim in its place
    InstallShell {
        #[command(flatten)]
        change: ShimChange,
        /// The shim to install [default: agentsh-shell-shim beside this program, else a built-in copy]
        #[arg(long, value_name = "FILE")]
        shim: Option<PathBuf>,
        /// Replace bash, and leave sh alone
        #[arg(long)]
        bash_only: bool,
        /// Arm the host: every shell goes through the daemon, with a terminal or without
        #[arg(long)]
        force: bool,
    },
    /// Put the original shells back
    UninstallShell(ShimChange),
    /// Say which shells are the shim, and whether the host is armed
    Status {
        #[command(flatten)]
        target: ShimTarget,
        /// Also say whether the installed shim is this one
        #[arg(long, value_name = "FILE")]
        shim: Option<PathBuf>,
    },
}

#[derive(Args)]
pub struct ShimTarget {
    /// The root of the system whose shells are meant
    #[arg(long, default_value = "/", value_name = "DIR")]
    pub root: PathBuf,
    /// bash as well as sh
    #[arg(long)]
    pub bash: bool,
    #[arg(long, default_value = "shell")]
    pub output: ExecFormat,
}

#[derive(Args)]
pub struct ShimChange {
    #[command(flatten)]
    pub target: ShimTarget,
    /// Only say what would be done
    #[arg(long)]
    pub dry_run: bool,
    /// Needed when the root is /
    #[arg(long = "i-understand-this-modifies-the-host")]
    pub consent: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DetectFormat {
    Table,
    Json,
    Yaml,
}

#[derive(Args)]
pub struct RegistriesArgs {
    /// [default: all of them]
    #[arg(value_parser = agentsh_policy::network::ECOSYSTEMS)]
    pub ecosystems: Vec<String>,
    /// Ask the installed package clients again, and record their answers
    #[arg(long)]
    pub refresh: bool,
    #[arg(long, env = "AGENTSH_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(Args)]
pub struct DetectArgs {
    #[arg(long, short, default_value = "table")]
    pub output: DetectFormat,
}
