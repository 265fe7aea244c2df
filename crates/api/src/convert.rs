//! Between the protobuf messages and the engine's own types, in both directions.

use agentsh_audit::{Event, EventFilter, StoredEvent};
use agentsh_policy::Notice;
use agentsh_quarantine::Entry;
use agentsh_session::command::{
    ClientState, CommandInput, CommandOutcome, CommandOutput, CommandRequest, CommandResult, Denial,
    EventCounts, PassedDescriptors, PassedTerminal, ResourceLimit,
};
use agentsh_session::{Reloaded, SessionInfo, SessionRequest};

use crate::proto::exec_input::Input;
use crate::proto::exec_output::Output;
use crate::proto::{self};

/// `Message = Type { fields of the same type } [options and lists of mirrored types] (other fields)`.
macro_rules! mirror {
    ($($wire:ident = $own:ident { $($same:ident)* } [$($nested:ident)*] $(($($rest:tt)*) ($($back:tt)*))?)*) => {$(
        mirror!(@from proto::$wire => $own, it, { $($same)* } [$($nested)*] $($($rest)*)?);
        mirror!(@from $own => proto::$wire, it, { $($same)* } [$($nested)*] $($($back)*)?);
    )*};
    (@from $from:ty => $to:ty, $it:ident, { $($same:ident)* } [$($nested:ident)*] $($field:ident: $get:expr),*) => {
        impl From<$from> for $to {
            fn from($it: $from) -> Self {
                Self { $($field: $get(&$it),)* $($same: $it.$same,)* $($nested: $it.$nested.convert(),)* }
            }
        }
    };
}

trait Convert<T> {
    fn convert(self) -> T;
}

impl<A: Into<B>, B> Convert<Option<B>> for Option<A> {
    fn convert(self) -> Option<B> {
        self.map(Into::into)
    }
}

impl<A: Into<B>, B> Convert<Vec<B>> for Vec<A> {
    fn convert(self) -> Vec<B> {
        self.into_iter().map(Into::into).collect()
    }
}

mirror! {
    CreateSessionRequest = SessionRequest {
        id workspace policy environment real_paths project_root review added_folders
    } []
    Session = SessionInfo {
        id state created_at workspace policy cwd owner mode layers commands project_root proxy_url selected
        added_folders
    } [notices]
    Reloaded = Reloaded { applied needs_new_session } [notices]
    Start = CommandRequest {
        session_id program argv in_place working_dir environment timeout_ms stdin max_output_bytes
        include_events traceparent caller_dir
    } [caller create]
    Caller = ClientState {
        environment directory umask ignored_signals blocked_signals leads_group niceness cpus
    } [limits descriptors]
    Limit = ResourceLimit { resource soft hard } []
    Descriptors = PassedDescriptors { numbers } [terminal]
    Terminal = PassedTerminal { numbers foreground } []
    Denial = Denial { operation target rule message source approval approval_timed_out } []
    EventCounts = EventCounts { file network blocked other } []
    StoredEvent = StoredEvent { sequence json } []
    EventQuery = EventFilter {
        session_id command_id types decision since until path_like domain_like text_like after limit offset
        ascending
    } [] (owner: |_| None) ()
    Exit = CommandResult {
        code signal note error command_id session_id duration_ms cpu_user_ms cpu_system_ms memory_peak_kb
        stdout_total_bytes stderr_total_bytes events
    } [denials counts]
    (outcome: |it: &proto::Exit| OUTCOMES[it.outcome() as usize])
    (outcome: |it: &CommandResult| OUTCOMES.iter().take_while(|other| **other != it.outcome).count() as i32)
}

/// In the order of their numbers in `sessions.proto`.
const OUTCOMES: [CommandOutcome; 6] = {
    use CommandOutcome::{Denied, Finished, Killed, NoSession, NotStarted, TimedOut};
    [Finished, Denied, NotStarted, TimedOut, Killed, NoSession]
};

impl From<Notice> for proto::Notice {
    fn from(Notice { text, routine, .. }: Notice) -> Self {
        Self { text, routine }
    }
}

impl From<proto::Notice> for Notice {
    fn from(proto::Notice { text, routine }: proto::Notice) -> Self {
        Self { routine, ..Self::warning(text) }
    }
}

impl From<Vec<Entry>> for proto::TrashList {
    fn from(entries: Vec<Entry>) -> Self {
        let describe = |entry: Entry| proto::TrashEntry {
            token: entry.token.to_string(),
            path: entry.path,
            size: entry.size,
            kept_at: Event::time(entry.kept_at),
            command_id: entry.command,
        };
        Self { entries: entries.into_iter().map(describe).collect() }
    }
}

impl From<CommandOutput> for proto::ExecOutput {
    fn from(output: CommandOutput) -> Self {
        let output = match output {
            CommandOutput::Started { command_id, session_id, pid } => {
                Output::Started(proto::Started { command_id, session_id, pid })
            }
            CommandOutput::Data { stream, data } => Output::Data(proto::Output { stream, data }),
            CommandOutput::Stopped { signal } => Output::Stopped(proto::Stopped { signal }),
            CommandOutput::Note(note) => Output::Note(note),
            CommandOutput::Exit(result) => Output::Exit((*result).into()),
        };
        Self { output: Some(output) }
    }
}

impl proto::ExecInput {
    /// `None` for a second `Start`.
    pub(crate) fn into_command_input(self) -> Option<CommandInput> {
        match self.input? {
            Input::Signal(proto::Signal { number, group }) => Some(CommandInput::Signal { number, group }),
            Input::Resume(proto::Resume { foreground }) => Some(CommandInput::Resume { foreground }),
            Input::Start(_) => None,
        }
    }
}
