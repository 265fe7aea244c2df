//! `agentsh exec`.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use agentsh_api::envelope::{self, EventDetail, ExecRequest};
use agentsh_api::proto::exec_input::Input;
use agentsh_api::proto::exec_output::Output;
use agentsh_api::proto::{self, Outcome};
use agentsh_session::command::{ClientState, CommandOutcome, CommandRequest, CommandResult};
use agentsh_shell_shim::{Ending, Inherited, Lost, ServerKind, TerminalHook, sys};
use anyhow::{Context, Result, anyhow, bail};
use prost::Message;

use crate::approve::prompt::Prompt;
use crate::args::{DaemonArgs, ExecArgs, ExecFormat};
use crate::{client, session};

/// How much of each stream the JSON holds. The SDKs take it for whole, so more than this is a failure.
const MAX_OUTPUT_BYTES: u64 = 64 << 20;

/// What a command would inherit from this process. With no `directory` it gets the session's.
pub fn describe(caller: &Inherited, directory: Option<&Path>) -> Result<ClientState> {
    let directory = directory.map_or(&[][..], |directory| directory.as_os_str().as_encoded_bytes());
    Ok(proto::Caller::decode(
        caller.describe(crate::environment().iter().map(Vec::as_slice), directory).as_slice(),
    )?
    .into())
}

fn traceparent() -> String {
    std::env::var("TRACEPARENT").unwrap_or_default()
}

/// Runs the command on this process's own descriptors.
pub fn attach(
    daemon: UnixStream,
    start: &CommandRequest,
    caller: &Inherited,
    quiet: bool,
    prompt: Option<&Prompt>,
) -> Result<Ending> {
    let start = proto::Start { traceparent: traceparent(), ..start.clone().into() };
    let play = &mut || prompt.into_iter().for_each(Prompt::answer_all);
    let hook = prompt.map(|prompt| TerminalHook { wake_fd: prompt.wake_fd(), play });
    // Of our own commands only `run` stands in for its caller.
    let server = if start.in_place { ServerKind::Embedded } else { ServerKind::Daemon };
    agentsh_shell_shim::attach(daemon.as_raw_fd(), &start.encode_to_vec(), caller, server, quiet, hook)
        .map_err(|lost| match lost {
            Lost::Closed => anyhow!("lost the daemon"),
            Lost::Silent => anyhow!("the daemon does not answer, so nothing was run; it may be stopped"),
        })
}

/// The status to exit with. After Ctrl-C we die of it too, so that a script around us stops.
pub fn status(ending: Ending) -> i32 {
    if ending.interrupted {
        ending.imitate();
    }
    if ending.outcome == Outcome::NoSession as u64 { 1 } else { ending.code }
}

pub fn exec(daemon: &DaemonArgs, args: ExecArgs, caller: &Inherited) -> Result<i32> {
    let request = match &args.json {
        Some(text) => serde_json::from_str(text).context("--json is not a valid request")?,
        None => {
            let mut words = args.command.iter().map(|word| word.to_string_lossy().into_owned());
            ExecRequest {
                command: words.next().unwrap_or_default(),
                args: words.collect(),
                ..ExecRequest::default()
            }
        }
    };
    let detail = args.events.or(request.detail()?).unwrap_or(EventDetail::Summary);
    let mut start = start(&args, &request, caller)?;
    let stream = daemon.connect_or_start()?;
    if args.output == ExecFormat::Shell && request.stdin.is_none() {
        return attach(stream, &start, caller, false, None).map(status);
    }

    // With no descriptors to follow, a signal ends us, and our going ends the command.
    sys::set_mask(0);
    if args.output == ExecFormat::Json {
        (start.max_output_bytes, start.include_events) = (MAX_OUTPUT_BYTES, detail != EventDetail::None);
    }
    let mut captured = [Vec::new(), Vec::new()];
    let mut exit = crate::runtime()?.block_on(follow(stream, start, |stream, data| match args.output {
        ExecFormat::Json => captured[usize::from(stream == 2)].extend(data),
        ExecFormat::Shell => drop(sys::write_all(stream.cast_signed(), data)),
    }))?;
    if exit.outcome == CommandOutcome::NoSession {
        bail!("{}", exit.cause());
    }
    if args.output == ExecFormat::Json
        && exit.stdout_total_bytes.max(exit.stderr_total_bytes) > MAX_OUTPUT_BYTES
    {
        exit.error += &format!(
            "agentsh: the command exited with {}, but its output is cut at 64 MiB; send it to a file, and read that in parts\n",
            exit.code
        );
        exit.code = exit.code.max(1);
    }
    match args.output {
        ExecFormat::Json => crate::print_json(&envelope::build(&request, &exit, &captured, detail))?,
        ExecFormat::Shell => drop(sys::write_all(2, [exit.note.as_str(), &exit.error].concat().as_bytes())),
    }
    Ok(exit.code.cast_signed())
}

fn start(args: &ExecArgs, request: &ExecRequest, caller: &Inherited) -> Result<CommandRequest> {
    let mut start = request.start()?;
    // The request has only their text, and they need not be UTF-8.
    if args.json.is_none() {
        start.argv = args.command.iter().map(|word| word.as_encoded_bytes().to_vec()).collect();
    }
    if let (Some(name), Some(first)) = (&args.argv0, start.argv.first_mut()) {
        let replaced = std::mem::replace(first, name.as_encoded_bytes().to_vec());
        if start.program.is_empty() {
            start.program = replaced;
        }
    }

    let from_file = |file: &Path| {
        std::fs::read_to_string(file)
            .with_context(|| format!("cannot read a session id from {}", file.display()))
    };
    let session_id = match (
        std::env::var("AGENTSH_SESSION_ID").ok().filter(|id| !id.is_empty()).or(args.session.clone()),
        &args.session_file,
    ) {
        (None, Some(file)) => from_file(file)?.trim().to_owned(),
        (id, _) => id.unwrap_or_default(),
    };
    let mut create =
        session::request(&args.root.clone().unwrap_or_else(agentsh_session::default_workspace), "")?;
    create.real_paths = args.real_paths;
    create.project_root = match &args.project_root {
        Some(root) => session::absolute(root)?,
        None if args.no_detect_root => create.workspace.clone(),
        None => Vec::new(),
    };
    Ok(CommandRequest {
        session_id,
        caller: Some(describe(caller, None)?),
        caller_dir: std::env::current_dir().unwrap_or_default().into_os_string().into_encoded_bytes(),
        create: client::creates_on_demand().then_some(create),
        timeout_ms: args.timeout.map_or(start.timeout_ms, envelope::milliseconds),
        traceparent: traceparent(),
        ..start
    })
}

/// Runs the command with its output coming back as messages.
async fn follow(
    stream: UnixStream,
    start: CommandRequest,
    mut write: impl FnMut(u32, &[u8]),
) -> Result<CommandResult> {
    let inputs = tokio_stream::once(proto::ExecInput { input: Some(Input::Start(start.into())) });
    let mut outputs = client::over(stream).await?.exec(inputs).await.map_err(client::explain)?.into_inner();
    loop {
        match outputs.message().await.ok().flatten().context("lost the daemon")?.output {
            Some(Output::Data(output)) => write(output.stream, &output.data),
            Some(Output::Note(note)) => drop(sys::write_all(2, note.as_bytes())),
            Some(Output::Exit(exit)) => return Ok(exit.into()),
            _ => {}
        }
    }
}
