//! The audit trail of `agentsh admin`, whose command runs in no session.

use std::sync::Arc;
use std::time::{Duration, Instant};

use agentsh_audit::export::Exporter;
use agentsh_audit::{Event, EventKind, Log};
use agentsh_dlp::{Redactor, Scope, Secrets};

use crate::Error;
use crate::config::Config;
use crate::events::Recorder;
use crate::redaction::abridge;

const EXPORT_WAIT: Duration = Duration::from_millis(500);
/// What the kernel gives for a process that no login has led to.
const NO_LOGIN: u32 = u32::MAX;

pub struct AdminLog {
    log: Arc<Log>,
    recorder: Recorder,
    exporter: Exporter,
    began: Instant,
}

impl Config {
    /// Returns once the command's start is stored.
    pub fn log_admin_command(&self, argv: &[Vec<u8>]) -> Result<AdminLog, Error> {
        let log = Arc::new(self.open_log()?);
        // Sinks that cannot start now get these events from the store later.
        let exporter = Exporter::start(&self.audit, &log).unwrap_or_default();
        let secrets = Arc::new(Secrets::new(Redactor::new(&self.dlp, Scope::Output)));
        let id = format!("admin-{}", uuid::Uuid::new_v4());
        let recorder = Recorder::new(Arc::clone(&log), 0, &id, secrets);
        let login = std::fs::read_to_string("/proc/self/loginuid").ok().and_then(|text| text.parse().ok());
        let event = recorder
            .event(EventKind::AdminCommandStarted)
            .with("directory", std::env::current_dir().unwrap_or_default().to_string_lossy())
            .with("login_uid", login.filter(|&uid: &u32| uid != NO_LOGIN))
            .with("sudo_user", std::env::var("SUDO_USER").ok());
        let (argv, truncated) = abridge(&recorder.redactor(), argv);
        recorder.record(Event { argv, truncated, pid: Some(std::process::id().cast_signed()), ..event });
        let begun = AdminLog { log, recorder, exporter, began: Instant::now() };
        begun.flush().map(|()| begun)
    }
}

impl AdminLog {
    pub fn finish(self, exit_code: i32) -> Result<(), Error> {
        let event = self.recorder.event(EventKind::AdminCommandFinished).with("exit_code", exit_code);
        self.recorder.record(event.with("duration_ms", self.began.elapsed().as_millis() as u64));
        self.flush().inspect(|()| self.exporter.stop(EXPORT_WAIT))
    }

    fn flush(&self) -> Result<(), Error> {
        let (sender, receiver) = std::sync::mpsc::channel();
        self.log.flush(move |outcome| drop(sender.send(outcome)));
        crate::events::flushed(receiver.recv().ok())
    }
}
