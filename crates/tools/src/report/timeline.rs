//! Commands in the order they began, each with its steps, and with what each of those did.

use std::collections::{BTreeMap, HashMap};

use agentsh_audit::{Event, EventKind};
use agentsh_base::text::printable;
use serde::Serialize;

use crate::report::digest::{self, Denials, FileRow, HostRow};
use crate::report::row::{Clock, Outcome, number, rule_of, times};
use crate::report::usage::{UsageRow, is_model_call};
use crate::report::words::target;

/// The report's own list of denials has them all.
const MAX_TARGETS: usize = 20;

#[derive(Debug, Default, Serialize)]
pub struct CommandRow {
    pub id: String,
    pub line: String,
    pub at_ms: u64,
    /// Neither is known while it runs.
    pub duration_ms: Option<u64>,
    pub exit_code: Option<u64>,
    /// Why agentsh ended it, or which limit it reached.
    pub notes: Vec<String>,
    /// These two, and `usage`, count its steps' too. The lists are of what it did outside its steps.
    pub denied: usize,
    pub would_deny: usize,
    /// Each comes after its parent, and before its parent's next child.
    pub processes: Vec<ProcessRow>,
    pub denials: Vec<Denials>,
    pub changed: Vec<FileRow>,
    pub hosts: Vec<HostRow>,
    pub quarantined: usize,
    #[serde(skip_serializing_if = "UsageRow::is_empty")]
    pub usage: UsageRow,
    /// The model calls that came after its last step.
    #[serde(skip_serializing_if = "UsageRow::is_empty")]
    pub usage_after: UsageRow,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<StepRow>,
}

/// An agent's tool call or own edits, a program that it started for itself, or a shell's job.
#[derive(Debug, Serialize)]
pub struct StepRow {
    pub number: u64,
    /// `tool`, `agent`, `helper` or `job`.
    pub kind: String,
    /// The agent or a helper was refused nothing, changed nothing and reached no host.
    pub is_routine: bool,
    /// The model calls since the step before it that was neither routine nor a helper.
    #[serde(skip_serializing_if = "UsageRow::is_empty")]
    pub usage_before: UsageRow,
    #[serde(flatten)]
    pub work: CommandRow,
}

#[derive(Debug, Serialize)]
pub struct ProcessRow {
    /// How many programs stand above it in the tree.
    pub level: usize,
    pub pid: Option<i32>,
    pub at_ms: u64,
    pub program: String,
    pub line: String,
    pub outcome: Outcome,
    pub rule: String,
    /// The refusals of what it did once it ran.
    pub denied: usize,
}

/// One command's programs, in the order they started.
#[derive(Default)]
struct Forest {
    nodes: Vec<(Option<usize>, ProcessRow)>,
    /// For each process, the node of what it runs now, and the process above it.
    running: HashMap<i32, (usize, Option<i32>)>,
}

impl Forest {
    fn add(&mut self, event: &Event, clock: Clock) {
        // With another parent than before, it is a new process that has been given a used id.
        let replaced = event.pid.and_then(|pid| self.running.get(&pid));
        let replaced = replaced.filter(|(_, above)| above.is_none() || *above == event.parent_pid);
        let parent = replaced.or_else(|| self.running.get(&event.parent_pid?)).map(|&(node, _)| node);
        let outcome = Outcome::of(event);
        if outcome != Outcome::Denied {
            self.running.extend(event.pid.map(|pid| (pid, (self.nodes.len(), event.parent_pid))));
        }
        let (program, line, rule) = (printable(&event.path), target(event), rule_of(event));
        let at_ms = clock.at(event);
        self.nodes.push((
            parent,
            ProcessRow { level: 0, pid: event.pid, at_ms, program, line, outcome, rule, denied: 0 },
        ));
    }

    fn blame(&mut self, event: &Event) {
        if let Some(&(node, _)) = event.pid.and_then(|pid| self.running.get(&pid)) {
            self.nodes[node].1.denied += times(event);
        }
    }

    /// Without recursion, since a session chooses how deep its tree is.
    fn depth_first(self) -> Vec<ProcessRow> {
        let (mut children, mut pending) = (vec![Vec::new(); self.nodes.len()], Vec::new());
        for (node, (parent, _)) in self.nodes.iter().enumerate().rev() {
            match *parent {
                Some(parent) => children[parent].push(node),
                None => pending.push((node, 0)),
            }
        }
        let mut waiting: Vec<_> = self.nodes.into_iter().map(|(_, process)| Some(process)).collect();
        let mut ordered = Vec::new();
        while let Some((node, level)) = pending.pop() {
            ordered.extend(waiting[node].take().map(|process| ProcessRow { level, ..process }));
            pending.extend(children[node].iter().map(|&child| (child, level + 1)));
        }
        ordered
    }
}

pub(crate) fn is_start(event: &Event) -> bool {
    matches!(event.kind, EventKind::Execve | EventKind::CommandRedirected)
}

fn split(id: &str) -> (&str, Option<u64>) {
    let step = id.rsplit_once('.').and_then(|(parent, number)| Some((parent, number.parse().ok()?)));
    step.map_or((id, None), |(parent, number)| (parent, Some(number)))
}

/// The id of a step's command, or of a command itself.
pub fn parent_of(id: &str) -> &str {
    split(id).0
}

/// What a command's or a step's own events come to.
fn describe(id: &str, events: &[&Event], at_ms: u64, clock: Clock) -> CommandRow {
    let (id, line) = (printable(id), "(its start is not in the log)".to_owned());
    let (mut command, mut forest) =
        (CommandRow { id, line, at_ms, ..CommandRow::default() }, Forest::default());
    for &event in events {
        let is_denied = event.is_refusal() && !event.is_probe();
        command.denied += usize::from(is_denied) * times(event);
        command.would_deny += usize::from(event.is_waived() && !event.is_probe()) * times(event);
        match event.kind {
            EventKind::CommandStarted => command.line = target(event),
            EventKind::CommandFinished => {
                (command.exit_code, command.duration_ms) =
                    (number(event, "exit_code"), number(event, "duration_ms"));
            }
            EventKind::CommandKilled => command.notes.push(printable(event.field("reason"))),
            EventKind::LimitReached => {
                command.notes.push(format!("reached {}", printable(event.field("limit"))))
            }
            EventKind::FileSoftDeleted => command.quarantined += 1,
            _ if is_start(event) => forest.add(event, clock),
            _ if is_denied => forest.blame(event),
            _ => {}
        }
    }
    let mut denials = digest::denials(events.iter().copied());
    denials.iter_mut().for_each(|rule| rule.targets.truncate(MAX_TARGETS));
    let (changed, hosts) = (digest::changed(events), digest::hosts(events));
    CommandRow { processes: forest.depth_first(), denials, changed, hosts, ..command }
}

/// `events` are one command's and its steps', and not none.
fn with_steps(id: &str, events: &[&Event], clock: Clock) -> CommandRow {
    let (mut own, mut steps) = (Vec::new(), BTreeMap::<u64, Vec<&Event>>::new());
    for &event in events {
        match split(&event.command_id).1 {
            Some(number) => steps.entry(number).or_default().push(event),
            None => own.push(event),
        }
    }
    let step = |(number, events): (u64, Vec<&Event>)| {
        let work = describe(&events[0].command_id, &events, clock.at(events[0]), clock);
        let framing = events.iter().find(|event| event.fields.contains_key("step"));
        let kind = printable(framing.map_or("", |event| event.field("kind")));
        let is_idle = work.denials.is_empty() && work.changed.is_empty() && work.hosts.is_empty();
        let is_routine = is_idle && work.quarantined == 0 && matches!(kind.as_str(), "helper" | "agent");
        StepRow { number, kind, is_routine, usage_before: UsageRow::default(), work }
    };
    let mut command = describe(id, &own, clock.at(events[0]), clock);
    command.steps = steps.into_iter().map(step).collect();
    let mut since_step = UsageRow::default();
    let listed = command.steps.iter_mut().filter(|step| !step.is_routine && step.kind != "helper");
    let mut awaited: HashMap<u64, &mut UsageRow> =
        listed.map(|it| (it.number, &mut it.usage_before)).collect();
    for &event in events {
        if let Some(usage_before) = split(&event.command_id).1.and_then(|number| awaited.remove(&number)) {
            *usage_before = std::mem::take(&mut since_step);
        }
        if is_model_call(event) {
            since_step.add(event);
        }
    }
    command.denied += command.steps.iter().map(|step| step.work.denied).sum::<usize>();
    command.would_deny += command.steps.iter().map(|step| step.work.would_deny).sum::<usize>();
    CommandRow { usage: UsageRow::of(events.iter().copied()), usage_after: since_step, ..command }
}

/// The commands, and the place of each among them by its id.
pub(crate) fn of<'a>(events: &[&'a Event], clock: Clock) -> (Vec<CommandRow>, HashMap<&'a str, usize>) {
    let (mut commands, mut places) = (Vec::<(&str, Vec<&Event>)>::new(), HashMap::new());
    for &event in events.iter().filter(|event| !event.command_id.is_empty()) {
        let id = parent_of(&event.command_id);
        let place = *places.entry(id).or_insert_with(|| {
            commands.push((id, Vec::new()));
            commands.len() - 1
        });
        commands[place].1.push(event);
    }
    (commands.iter().map(|(id, events)| with_steps(id, events, clock)).collect(), places)
}
