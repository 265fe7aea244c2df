//! Running commands for the API's callers.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use agentsh_session::Error;
use agentsh_session::command::{self, CommandOutcome, CommandOutput, CommandRequest, CommandResult, Inputs};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::arguments::Arguments;
use crate::calls::{ItemSender, Reply};
use crate::envelope::{self, EventDetail, ExecRequest};
use crate::output::{MAX_STREAM_BYTES, whole_characters};
use crate::server::ApiCall;
use crate::trace;

/// How many outputs may wait for a slow client before the command has to wait too.
const BACKLOG: usize = 8;

/// Dropping it ends the command.
pub type OutputQueue = mpsc::Receiver<CommandOutput>;

pub fn no_inputs() -> Inputs {
    Box::pin(tokio_stream::empty())
}

/// How the command ended, and its stdout and stderr.
pub async fn collect(mut running: OutputQueue) -> Result<(CommandResult, [Vec<u8>; 2]), Error> {
    let mut captured = [Vec::new(), Vec::new()];
    loop {
        match running.recv().await {
            Some(CommandOutput::Data { stream, data }) => captured[usize::from(stream == 2)].extend(data),
            Some(CommandOutput::Exit(exit)) if exit.outcome != CommandOutcome::NoSession => {
                return Ok((*exit, captured));
            }
            Some(CommandOutput::Exit(_)) | None => {
                return Err(Error::NotFound("session not found".to_owned()));
            }
            Some(_) => {}
        }
    }
}

impl ApiCall {
    /// Starts a command, and keeps none of its output.
    pub fn spawn(&self, mut start: CommandRequest, files: Vec<OwnedFd>, inputs: Inputs) -> OutputQueue {
        // A trace context that is not valid is ignored, as the standard has it.
        start.traceparent = trace::normalize(&start.traceparent)
            .or_else(|| trace::normalize(&self.traceparent))
            .unwrap_or_default();
        if let Some(caller) = &mut start.caller {
            self.engine.withhold_secrets(&mut caller.environment);
        }
        self.connection.server.metrics.commands.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        let (outputs, running) = mpsc::channel(BACKLOG);
        let client =
            command::CommandClient { peer: self.peer.clone(), pid: self.connection.pid, inputs, outputs };
        tokio::spawn(command::run(Arc::clone(&self.engine), client, start, files));
        running
    }

    /// Starts a command. If its output comes back as messages, it is also kept for paging.
    pub fn launch(&self, start: CommandRequest, files: Vec<OwnedFd>, inputs: Inputs) -> OutputQueue {
        if start.caller.as_ref().is_some_and(|caller| caller.descriptors.is_some()) {
            return self.spawn(start, files, inputs);
        }
        let cap = Some(start.max_output_bytes).filter(|&cap| cap > 0).unwrap_or(u64::MAX);
        let start = CommandRequest { max_output_bytes: cap.max(MAX_STREAM_BYTES), ..start };
        let mut running = self.spawn(start, files, inputs);
        let (call, (outputs, relayed)) = (self.clone(), mpsc::channel(BACKLOG));
        tokio::spawn(async move {
            let (mut kept, mut seen) = ([Vec::new(), Vec::new()], [0_u64; 2]);
            while let Some(mut output) =
                tokio::select! { output = running.recv() => output, () = outputs.closed() => None }
            {
                match &mut output {
                    CommandOutput::Data { stream, data } => {
                        let (index, length) = (usize::from(*stream == 2), data.len() as u64);
                        let within = |limit: u64| limit.saturating_sub(seen[index]).min(length) as usize;
                        kept[index].extend(&data[..within(MAX_STREAM_BYTES)]);
                        data.truncate(within(cap));
                        seen[index] += length;
                        if data.is_empty() {
                            continue;
                        }
                    }
                    CommandOutput::Exit(exit) => {
                        if let Ok(session) = call.engine.find(&call.peer, &exit.session_id) {
                            call.connection.server.output.keep(&session, exit, std::mem::take(&mut kept));
                        }
                    }
                    _ => {}
                }
                let _ = outputs.send(output).await;
            }
        });
        relayed
    }

    /// The command that `arguments` ask for, in a session that the caller may run it in.
    pub fn request(&self, arguments: Arguments) -> Result<(ExecRequest, CommandRequest), Error> {
        self.peer.may_act()?;
        let session_id = self.session(&arguments)?.id.clone();
        let request: ExecRequest = arguments.parse()?;
        let start = CommandRequest { session_id, ..request.start()? };
        Ok((request, start))
    }

    pub async fn run_command(&self, arguments: Arguments) -> Result<Reply, Error> {
        let (request, mut start) = self.request(arguments)?;
        let detail = request.detail()?.unwrap_or(EventDetail::All);
        (start.max_output_bytes, start.include_events) =
            (envelope::MAX_OUTPUT_BYTES, detail != EventDetail::None);
        let (exit, captured) = collect(self.launch(start, Vec::new(), no_inputs())).await?;
        let result = envelope::build(&request, &exit, &captured, detail);
        Ok(if exit.outcome == CommandOutcome::Denied { Reply::Denied(result) } else { Reply::Json(result) })
    }

    pub fn stream_command(&self, arguments: Arguments) -> Result<Reply, Error> {
        let running = self.launch(self.request(arguments)?.1, Vec::new(), no_inputs());
        Ok(Reply::stream(|feed| relay(running, feed)))
    }
}

async fn relay(mut running: OutputQueue, feed: ItemSender) -> Option<()> {
    const STREAMS: [&str; 2] = ["stdout", "stderr"];
    let send = async |command_id: &str, index: usize, data: &[u8]| {
        if !data.is_empty() {
            let item = json!({ "command_id": command_id, "stream": STREAMS[index], "data": String::from_utf8_lossy(data) });
            feed.send((STREAMS[index], item)).await.ok()?;
        }
        Some(())
    };
    let (mut command_id, mut pending) = (String::new(), [Vec::new(), Vec::new()]);
    let exit = loop {
        match running.recv().await? {
            CommandOutput::Started { command_id: id, .. } => command_id = id,
            CommandOutput::Data { stream, data } => pending[usize::from(stream == 2)].extend(data),
            CommandOutput::Exit(exit) => break exit,
            _ => {}
        }
        // Output can overtake the news that the command has started.
        for (index, bytes) in pending.iter_mut().enumerate().filter(|_| !command_id.is_empty()) {
            let whole: Vec<u8> = bytes.drain(..whole_characters(bytes)).collect();
            send(&command_id, index, &whole).await?;
        }
    };
    pending[1].extend([exit.note.as_bytes(), exit.error.as_bytes()].concat());
    for (index, bytes) in pending.iter().enumerate() {
        send(&exit.command_id, index, bytes).await?;
    }
    let done: Value = json!({
        "command_id": exit.command_id,
        "exit_code": exit.code,
        "duration_ms": exit.duration_ms,
        "stdout_truncated": false,
        "stderr_truncated": false,
    });
    feed.send(("done", done)).await.ok()
}
