//! A command on a terminal, over a WebSocket. Binary messages are keys and output; text ones are JSON.
//!
//! We stand where the shim would: the command is given a pty of ours as its caller's terminal.

use std::io;
use std::os::fd::OwnedFd;

use agentsh_policy::environment;
use agentsh_session::Error;
use agentsh_session::command::{
    ClientState, CommandInput, CommandOutput, CommandRequest, CommandResult, PassedDescriptors,
    PassedTerminal,
};
use axum::extract::ws::{Message, WebSocket};
use rustix::termios::{Winsize, tcsetwinsize};
use serde_json::{Map, Value, json};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::arguments::Arguments;
use crate::server::ApiCall;

const CHUNK: usize = 16 << 10;
const SIGNAL_BACKLOG: usize = 16;
/// Above this many keys that the command has not taken, we stop reading from the client.
const MAX_TYPED: usize = 1 << 20;

#[rustfmt::skip]
const SIGNALS: [(&str, i32); 9] = [
    ("HUP", libc::SIGHUP), ("INT", libc::SIGINT), ("QUIT", libc::SIGQUIT), ("KILL", libc::SIGKILL),
    ("TERM", libc::SIGTERM), ("USR1", libc::SIGUSR1), ("USR2", libc::SIGUSR2), ("TSTP", libc::SIGTSTP),
    ("CONT", libc::SIGCONT),
];

fn control(text: &str) -> Result<Arguments, Error> {
    let fields = serde_json::from_str::<Map<String, Value>>(text);
    fields
        .map(Arguments)
        .map_err(|cause| Error::Invalid(format!("a text message must be a JSON object: {cause}")))
}

fn resize(master: &AsyncFd<OwnedFd>, arguments: &Arguments) -> Result<(), Error> {
    let size =
        |name, usual| Ok::<_, Error>(arguments.number(name)?.filter(|&count| count > 0).unwrap_or(usual));
    let size = Winsize { ws_row: size("rows", 24)?, ws_col: size("cols", 80)?, ws_xpixel: 0, ws_ypixel: 0 };
    tcsetwinsize(master, size).map_err(Error::io("resize the terminal"))
}

/// The master and the slave.
fn open_pty() -> io::Result<(AsyncFd<OwnedFd>, OwnedFd)> {
    let (master, slave) = agentsh_session::command::open_pty()?;
    rustix::io::ioctl_fionbio(&master, true)?;
    Ok((agentsh_sys::watch(master, Interest::READABLE)?, slave))
}

fn read(master: &OwnedFd) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(CHUNK);
    match rustix::io::read(master, rustix::buffer::spare_capacity(&mut bytes))? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(bytes),
    }
}

async fn send(socket: &mut WebSocket, message: Message) -> Result<(), Error> {
    socket.send(message).await.map_err(io::Error::other).map_err(Error::io("write to the client"))
}

impl ApiCall {
    pub async fn terminal(self, session_id: String, mut socket: WebSocket) {
        let last = match self.converse(session_id, &mut socket).await {
            Ok(exit) => json!({ "type": "exit", "exit_code": exit.code, "duration_ms": exit.duration_ms }),
            Err(error) => json!({ "type": "error", "message": error.to_string() }),
        };
        let _ = socket.send(Message::text(last.to_string())).await;
        let _ = socket.send(Message::Close(None)).await;
        // Closing with keys unread would reset the connection, and the client could lose the end.
        let until_closed = async { while let Some(Ok(_)) = socket.recv().await {} };
        let _ = tokio::time::timeout(self.engine.config.api.read_timeout, until_closed).await;
    }

    async fn converse(&self, session_id: String, socket: &mut WebSocket) -> Result<CommandResult, Error> {
        let mut arguments =
            match tokio::time::timeout(self.engine.config.api.read_timeout, socket.recv()).await {
                Ok(Some(Ok(Message::Text(text)))) => control(&text)?,
                _ => Arguments::default(),
            };
        if arguments.text("type")? != Some("start") {
            return Err(Error::Invalid("the first message must be of type `start`".to_owned()));
        }
        arguments.0.insert("session_id".to_owned(), session_id.into());
        let (master, slave) = open_pty().map_err(Error::io("open a terminal"))?;
        resize(&master, &arguments)?;
        let start = self.terminal_start(arguments)?;
        let (mut keys, taken) = tokio::net::unix::pipe::pipe().map_err(Error::io("open a terminal"))?;
        let files = vec![slave, taken.into_nonblocking_fd().map_err(Error::io("open a terminal"))?];
        let (inputs, queued) = mpsc::channel(SIGNAL_BACKLOG);
        let mut running = self.spawn(start, files, Box::pin(ReceiverStream::new(queued)));

        let (mut typed, mut has_screen) = (Vec::new(), true);
        let exit = loop {
            tokio::select! {
                shown = master.async_io(Interest::READABLE, read), if has_screen => match shown {
                    Ok(bytes) => send(socket, Message::binary(bytes)).await?,
                    Err(_) => has_screen = false,
                },
                written = keys.write(&typed), if !typed.is_empty() => drop(typed.drain(..written.unwrap_or(typed.len()))),
                message = socket.recv(), if typed.len() < MAX_TYPED => match message {
                    Some(Ok(Message::Binary(bytes))) => typed.extend(bytes),
                    Some(Ok(Message::Text(text))) => _ = inputs.try_send(obey(&master, &control(&text)?)?),
                    Some(Ok(Message::Ping(_) | Message::Pong(_))) => {}
                    _ => return Err(Error::Invalid("the client has left".to_owned())),
                },
                output = running.recv() => match output {
                    Some(CommandOutput::Note(note)) => send(socket, Message::binary(note.replace('\n', "\r\n"))).await?,
                    // There is no shell above it to bring it back.
                    Some(CommandOutput::Stopped { .. }) => _ = inputs.try_send(CommandInput::Resume { foreground: true }),
                    Some(CommandOutput::Exit(exit)) => break *exit,
                    Some(_) => {}
                    None => return Err(Error::NotFound("session not found".to_owned())),
                },
            }
        };
        // Bounded, since a background process may never stop writing.
        for bytes in std::iter::from_fn(|| read(master.get_ref()).ok()).take(64) {
            send(socket, Message::binary(bytes)).await?;
        }
        let said = [exit.note.as_str(), &exit.error].concat().replace('\n', "\r\n");
        if !said.is_empty() {
            send(socket, Message::binary(said)).await?;
        }
        Ok(exit)
    }

    fn terminal_start(&self, arguments: Arguments) -> Result<CommandRequest, Error> {
        let session = self.session(&arguments)?;
        let (_, start) = self.request(arguments)?;
        // A command that stands in for its caller has no time limit, but misses what `export` has set.
        let mut variables = session.base_environment.clone();
        environment::set(&mut variables, b"TERM=xterm-256color".to_vec());
        session.state.lock().apply_exports(&mut variables);
        let terminal = PassedTerminal { numbers: vec![0, 1, 2], foreground: true };
        let caller = ClientState {
            environment: variables,
            umask: 0o022,
            leads_group: true,
            descriptors: Some(PassedDescriptors { numbers: Vec::new(), terminal: Some(terminal) }),
            ..Default::default()
        };
        Ok(CommandRequest { caller: Some(caller), in_place: true, ..start })
    }
}

fn obey(master: &AsyncFd<OwnedFd>, arguments: &Arguments) -> Result<CommandInput, Error> {
    let signal = match arguments.required("type")? {
        "resize" => resize(master, arguments).map(|()| libc::SIGWINCH)?,
        "signal" => {
            let name = arguments.required("name")?.to_ascii_uppercase();
            agentsh_policy::yaml::keyword("signal", name.trim_start_matches("SIG"), &SIGNALS)?
        }
        other => return Err(Error::Invalid(format!("`{other}` is not `resize` or `signal`"))),
    };
    Ok(CommandInput::Signal { number: signal.cast_unsigned(), group: true })
}
