//! The daemon's end of a resolver: our own binary, run as a command of the session.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use agentsh_broker::{Asking, Candidate, CommandSpec, Observer, Record, Vetted};
use agentsh_packages::Install;
use agentsh_packages::resolve::{DaemonMessage, Job, ResolverMessage};
use agentsh_policy::Rule;
use agentsh_policy::packages::RESOLVER_ARGUMENT;
use agentsh_quarantine::Label;
use agentsh_supervisor::launch::{KeeperEvent, Spawn};
use agentsh_supervisor::{Recipients, Running};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;

use super::{Gate, broken};
use crate::events::Recorder;
use crate::session::Session;

const MAX_NEWS_BYTES: u64 = 32 << 20;
/// For it to clear its scratch folder away.
const GRACE: Duration = Duration::from_secs(5);
const KILL_INTERVAL: Duration = Duration::from_millis(20);

/// A folder in which Python is held, and what lets it go.
pub type Build = (Vec<u8>, oneshot::Sender<()>);

/// What the processes of one resolver may do unchecked: run its client with the arguments that it has
/// announced. Any other install that they start is checked as if the session had started it.
pub struct Pass {
    /// The command that the check is for.
    pub command: String,
    /// How many resolvers stand between that command and this one's processes.
    pub depth: usize,
    announced: Mutex<Option<Vec<String>>>,
    builds: mpsc::UnboundedSender<Build>,
    /// Why an install that they started was refused, and so why the dry run failed if it did.
    pub refusal: Mutex<Option<Rule>>,
}

impl Pass {
    pub fn covers(&self, install: &Install) -> bool {
        self.announced.lock().as_ref() == Some(&install.arguments)
    }

    /// Waits until the package that is unpacked in `folder`, if any, has passed.
    pub async fn admit_build(self: Arc<Self>, folder: Vec<u8>) -> Vetted {
        let (release, released) = oneshot::channel();
        let _ = self.builds.send((folder, release));
        released
            .await
            .map_or_else(|_| broken("The install that this is for was stopped."), |()| Vetted::default())
    }
}

/// Its events are the held command's, but its refusals are not for that command's caller, who will
/// meet the same ones.
struct QuietObserver {
    recorder: Recorder,
    command: Arc<dyn Observer>,
}

impl Observer for QuietObserver {
    fn record(&self, record: Record<'_>) {
        self.recorder.record_described(self.recorder.describe(&record, None));
    }

    fn kept(&self, record: Record<'_>, token: &str) {
        self.recorder.kept(record, token);
    }

    fn has_approver(&self) -> bool {
        self.command.has_approver()
    }

    fn ask(&self, record: Record<'_>) -> Asking {
        self.command.ask(record)
    }
}

/// Dropping it ends its processes.
pub struct ResolverProcess {
    stream: BufReader<tokio::net::UnixStream>,
    unread: Vec<u8>,
    pub pass: Arc<Pass>,
    builds: mpsc::UnboundedReceiver<Build>,
    dismissal: oneshot::Sender<()>,
    keeper: JoinHandle<()>,
}

pub enum ResolverEvent {
    News(ResolverMessage),
    Build(Build),
}

impl ResolverProcess {
    pub async fn start(
        (gate, session): (&Arc<Gate>, &Arc<Session>),
        (candidate, install): (&Candidate, &Install),
        recorder: &Recorder,
        depth: usize,
    ) -> io::Result<Self> {
        let own = agentsh_base::files::own_program()?;
        // It gets no variable, since one such as LD_PRELOAD would let the session speak for it.
        let spawn = Spawn {
            argv: vec![own.clone(), RESOLVER_ARGUMENT.into()],
            program: own,
            directory: candidate.directory.clone(),
            umask: 0o022,
            own_group: true,
            descriptors: vec![0, 1, 2],
            ..Spawn::default()
        };
        let id = format!("check-{}", uuid::Uuid::new_v4());
        let label = Label {
            session: session.id.clone(),
            command: id.clone(),
            summary: format!("the check of a {} command", install.client()),
            workspace: session.workspace.clone(),
            ..Label::default()
        };
        let observer =
            Arc::new(QuietObserver { recorder: recorder.clone(), command: Arc::clone(&candidate.observer) });
        let spec = CommandSpec { nested: true, ..CommandSpec::new(observer, Arc::new(label)) };
        let ((ours, theirs), null) = (UnixStream::pair()?, std::fs::File::create("/dev/null")?);
        ours.set_nonblocking(true)?;
        let stream = BufReader::new(tokio::net::UnixStream::from_std(ours)?);
        let running =
            session.sandbox.spawn(spawn, &[theirs.as_fd(), null.as_fd(), null.as_fd()], spec).await?;
        drop(theirs);

        // It does nothing until it has its job, so this is in time.
        let (requests, builds) = mpsc::unbounded_channel();
        let pass = Arc::new(Pass {
            command: recorder.command_id.clone(),
            depth,
            announced: Mutex::default(),
            builds: requests,
            refusal: Mutex::default(),
        });
        gate.resolvers.lock().insert(id.clone(), Arc::clone(&pass));
        let (dismissal, dismissed) = oneshot::channel();
        let (gate, session) = (Arc::clone(gate), Arc::clone(session));
        let keeper = tokio::spawn(async move {
            keep(running, dismissed).await;
            gate.resolvers.lock().remove(&id);
            session.finish_batch(&id, true).await;
        });
        let mut resolver = Self { stream, unread: Vec::new(), pass, builds, dismissal, keeper };
        let Candidate { program, argv, environment, .. } = candidate.clone();
        resolver
            .tell(&DaemonMessage::Start(Job { install: install.clone(), program, argv, environment }))
            .await?;
        Ok(resolver)
    }

    pub async fn tell(&mut self, order: &DaemonMessage) -> io::Result<()> {
        let mut line = serde_json::to_vec(order)?;
        line.push(b'\n');
        self.stream.write_all(&line).await
    }

    pub async fn permit(&mut self, arguments: Vec<String>) -> io::Result<()> {
        *self.pass.announced.lock() = Some(arguments);
        self.tell(&DaemonMessage::Proceed).await
    }

    pub async fn next(&mut self) -> io::Result<ResolverEvent> {
        let mut limited = (&mut self.stream).take(MAX_NEWS_BYTES - self.unread.len() as u64);
        tokio::select! {
            Some(build) = self.builds.recv() => Ok(ResolverEvent::Build(build)),
            read = limited.read_until(b'\n', &mut self.unread) => {
                let news = read.map(|_| serde_json::from_slice(&std::mem::take(&mut self.unread)))?;
                news.map(ResolverEvent::News).map_err(|_| io::Error::other("it ended without an answer"))
            }
        }
    }

    /// Returns once its processes are gone.
    pub async fn dismiss(self) {
        let Self { stream, builds, dismissal, keeper, .. } = self;
        drop((stream, builds, dismissal));
        let _ = keeper.await;
    }
}

/// Follows the command to its end. What the resolver leaves behind is killed, as it is if it lingers.
async fn keep(mut running: Running, dismissed: oneshot::Receiver<()>) {
    let overdue = async {
        let _ = dismissed.await;
        tokio::time::sleep(GRACE).await;
    };
    let mut overdue = std::pin::pin!(overdue);
    let mut is_over = false;
    loop {
        tokio::select! {
            report = running.next() => match report {
                Ok(KeeperEvent::Empty) | Err(_) => return,
                Ok(report) => is_over |= matches!(report, KeeperEvent::Exited(_)),
            },
            () = &mut overdue, if !is_over => is_over = true,
            () = tokio::time::sleep(KILL_INTERVAL), if is_over => running.signal(libc::SIGKILL, Recipients::Tree),
        }
    }
}
