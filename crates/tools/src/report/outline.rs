//! What the text and Markdown reports say, apart from how each lays it out.

use agentsh_base::text::plural;

use crate::report::words::duration;
use crate::report::{CommandRow, Outcome, ProcessRow, Report, StepRow, UsageRow};

/// What a summary keeps of each list, of each rule's targets, of each tree and of each line.
const ROWS: usize = 20;
const TARGETS: usize = 5;
const PROCESSES: usize = 12;
const STEPS: usize = 40;
const WIDTH: usize = 100;
/// Deeper programs are drawn at this level.
const MAX_INDENT: usize = 24;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verbosity {
    Summary,
    /// Every row at full length, and every event.
    Detailed,
}

pub enum Cell {
    Ours(String),
    /// The session or its policy chose this text.
    Theirs(String),
}

pub enum Block {
    Title(String),
    Heading(&'static str),
    Line(Vec<Cell>),
    Table(&'static [&'static str], Vec<Vec<Cell>>),
    Verbatim(Vec<String>),
}

fn ours(text: impl ToString) -> Cell {
    Cell::Ours(text.to_string())
}

fn joined(items: impl IntoIterator<Item: ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

struct ReportText {
    level: Verbosity,
    blocks: Vec<Block>,
}

impl ReportText {
    fn limit(&self, in_summary: usize) -> usize {
        if self.level == Verbosity::Summary { in_summary } else { usize::MAX }
    }

    fn clip(&self, text: &str) -> String {
        text.char_indices()
            .nth(self.limit(WIDTH))
            .map_or(text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
    }

    fn theirs(&self, text: &str) -> Cell {
        Cell::Theirs(self.clip(text))
    }

    fn more(&mut self, total: usize, shown: usize) {
        if total > shown {
            self.blocks
                .push(Block::Line(vec![ours(format!("and {} more (--level detailed)", total - shown))]));
        }
    }

    fn table<T>(
        &mut self,
        columns: &'static [&'static str],
        items: &[T],
        limit: usize,
        row: fn(&Self, &T) -> Vec<Cell>,
    ) {
        let rows = items.iter().take(self.limit(limit)).map(|item| row(self, item)).collect();
        self.blocks.push(Block::Table(columns, rows));
        self.more(items.len(), self.limit(limit));
    }

    /// Whether there is anything to put under it.
    fn heading<T>(&mut self, title: &'static str, items: &[T]) -> bool {
        self.blocks.extend((!items.is_empty()).then_some(Block::Heading(title)));
        !items.is_empty()
    }

    fn summary(&mut self, Report { session, summary, warnings, .. }: &Report) {
        let state = if session.ended { "" } else { ", with no end recorded" };
        let started = session.started.split('.').next().unwrap_or_default().replace('T', " ");
        let policy = match session.rehearsal.as_str() {
            "" => session.policy.clone(),
            how => format!("{} (not enforced: {how})", session.policy),
        };
        let mut counts = vec![format!("{} ({} failed)", plural(summary.commands, "command"), summary.failed)];
        counts.extend((summary.steps > 0).then(|| plural(summary.steps, "step")));
        counts.extend([plural(summary.programs, "program"), format!("{} denied", summary.denied)]);
        counts.extend((summary.would_deny > 0).then(|| format!("{} would be denied", summary.would_deny)));
        counts.extend([
            plural(summary.hosts, "host"),
            plural(summary.changed as usize, "file change"),
            format!("{} quarantined", summary.quarantined),
            format!("{} redacted", summary.redacted),
        ]);
        let facts = [
            ("Started", format!("{started} UTC, for {}{state}", duration(session.duration_ms))),
            ("Policy", policy),
            ("Mode", session.mode.clone()),
            ("Workspace", session.workspace.clone()),
        ];
        let facts = facts.into_iter().map(|(name, value)| vec![ours(name), Cell::Theirs(value)]).collect();
        self.blocks.extend([Block::Title(session.id.clone()), Block::Table(&["", ""], facts)]);
        self.blocks.push(Block::Line(vec![ours(joined(counts))]));
        if !summary.usage.is_empty() {
            let models = self.theirs(&joined(&summary.usage.models));
            self.blocks.push(Block::Line(vec![ours(format!("{}, with", summary.usage.describe())), models]));
        }
        self.blocks.extend(
            warnings.iter().map(|text| Block::Line(vec![ours("Warning:"), Cell::Theirs(text.clone())])),
        );
    }

    /// A command's or a step's first line.
    fn headline(&self, command: &CommandRow, label: &str, ending: Option<String>) -> String {
        let mut facts = Vec::from_iter(ending);
        facts.extend(command.duration_ms.map(duration).into_iter().chain(command.notes.iter().cloned()));
        facts.extend((command.denied > 0).then(|| format!("{} denied", command.denied)));
        facts.extend((command.would_deny > 0).then(|| format!("{} would be denied", command.would_deny)));
        format!("+{}  {label}{}  [{}]", duration(command.at_ms), self.clip(&command.line), joined(facts))
    }

    fn tree(&self, processes: &[ProcessRow]) -> Vec<String> {
        let is_notable = |it: &ProcessRow| it.denied > 0 || it.outcome != Outcome::Allowed;
        let shown = with_forebears(processes, self.limit(PROCESSES), is_notable);
        let describe = |process: &&ProcessRow| {
            let remark = match (process.outcome, process.denied) {
                (Outcome::Allowed, 0) => String::new(),
                (Outcome::Allowed, count) => format!("  [{count} denied]"),
                (outcome, _) => format!("  [{}: {}]", outcome, process.rule),
            };
            let indent = "  ".repeat(process.level.min(MAX_INDENT) + 1);
            format!("{indent}└ {}{remark}", self.clip(&process.line))
        };
        let left = processes.len() - shown.len();
        let more = (left > 0).then(|| format!("  and {}", plural(left, "more program")));
        shown.iter().map(describe).chain(more).collect()
    }

    /// What a step was refused, changed and reached.
    fn effects(&self, work: &CommandRow) -> Vec<String> {
        let denials = work.denials.iter().flat_map(|rule| {
            let (outcome, name) = (rule.outcome, &rule.rule);
            rule.targets
                .iter()
                .map(move |it| format!("{outcome} {} {} (rule={name})", it.operation, it.target))
        });
        let files = work.changed.iter().map(|it| format!("{} {}", it.change, it.path));
        let hosts = work.hosts.iter().filter(|it| it.reached > 0).map(|it| format!("reached {}", it.host));
        let mut lines = Vec::new();
        for all in [denials.collect::<Vec<_>>(), files.collect(), hosts.collect()] {
            let shown = all.len().min(self.limit(TARGETS));
            lines.extend(all[..shown].iter().map(|line| format!("    {}", self.clip(line))));
            lines.extend((shown < all.len()).then(|| format!("    and {} more", all.len() - shown)));
        }
        lines
    }

    fn steps(&self, command: &CommandRow) -> Vec<String> {
        let is_detailed = self.level == Verbosity::Detailed;
        let listed: Vec<&StepRow> = command.steps.iter().filter(|it| is_detailed || !it.is_routine).collect();
        let is_notable = |it: &&StepRow| !it.work.denials.is_empty() || !it.work.changed.is_empty();
        let shown = choose(&listed, self.limit(STEPS), is_notable);
        let tokens = |usage: &UsageRow| (!usage.is_empty()).then(|| format!("· {}", usage.describe()));
        let mut lines = Vec::new();
        for StepRow { number, kind, usage_before, work, .. } in shown.iter().map(|it| **it) {
            lines.extend(tokens(usage_before));
            let ending = work.duration_ms.is_none().then(|| "no end recorded".to_owned());
            lines.push(self.headline(work, &format!("step {number} ({kind})  "), ending));
            lines.extend(self.effects(work));
            if is_detailed {
                lines.extend(self.tree(&work.processes).iter().map(|line| format!("  {line}")));
            }
        }
        lines.extend(tokens(&command.usage_after));
        let (left, routine) = (listed.len() - shown.len(), command.steps.len() - listed.len());
        lines.extend((left > 0).then(|| format!("and {}", plural(left, "more step"))));
        lines.extend((routine > 0).then(|| format!("and {} that changed nothing", plural(routine, "step"))));
        lines.iter().map(|line| format!("  {line}")).collect()
    }

    fn timeline(&mut self, commands: &[CommandRow]) {
        let is_notable = |it: &CommandRow| {
            it.denied + it.would_deny > 0 || it.exit_code != Some(0) || !it.steps.is_empty()
        };
        let mut lines = Vec::new();
        for command in choose(commands, self.limit(ROWS), is_notable) {
            let ending =
                command.exit_code.map_or("no end recorded".to_owned(), |code| format!("exit {code}"));
            lines.push(self.headline(command, "", Some(ending)));
            lines.extend(self.tree(&command.processes).into_iter().chain(self.steps(command)));
        }
        self.blocks.push(Block::Verbatim(lines));
        self.more(commands.len(), self.limit(ROWS));
    }
}

/// Up to `limit` places, in order: the notable ones, and then the first.
fn places<T>(items: &[T], limit: usize, is_notable: impl Fn(&T) -> bool) -> Vec<usize> {
    let mut places: Vec<usize> = (0..items.len()).collect();
    places.sort_by_key(|&place| !is_notable(&items[place]));
    places.truncate(limit);
    places.sort_unstable();
    places
}

fn choose<T>(items: &[T], limit: usize, is_notable: impl Fn(&T) -> bool) -> Vec<&T> {
    places(items, limit, is_notable).into_iter().map(|place| &items[place]).collect()
}

/// As [`choose`], with the programs above each, so that none seems to be another's child.
fn with_forebears(
    tree: &[ProcessRow],
    limit: usize,
    is_notable: impl Fn(&ProcessRow) -> bool,
) -> Vec<&ProcessRow> {
    let (chosen, mut shown, mut wanted_below) = (places(tree, limit, is_notable), Vec::new(), 0);
    for (place, process) in tree.iter().enumerate().rev() {
        if process.level < wanted_below || chosen.binary_search(&place).is_ok() {
            shown.push(process);
            wanted_below = process.level.min(MAX_INDENT);
        }
    }
    shown.reverse();
    shown
}

pub fn of(report: &Report, level: Verbosity) -> Vec<Block> {
    let mut outline = ReportText { level, blocks: Vec::new() };
    outline.summary(report);
    if outline.heading("Timeline", &report.commands) {
        outline.timeline(&report.commands);
    }
    outline.heading("Denials by rule", &report.denials);
    for denials in &report.denials {
        let tally = format!("({}: {})", denials.outcome, denials.count);
        let texts = [&denials.source, &denials.message].map(|text| Cell::Theirs(text.clone()));
        outline.blocks.push(Block::Line(
            [outline.theirs(&denials.rule), ours(tally)].into_iter().chain(texts).collect(),
        ));
        outline.table(&["Times", "Operation", "Target"], &denials.targets, TARGETS, |outline, it| {
            vec![ours(it.count), outline.theirs(&it.operation), outline.theirs(&it.target)]
        });
    }
    if outline.heading("Hosts", &report.hosts) {
        let columns = &["Host", "Ports", "Reached", "Look-ups", "Denied", "Rules"];
        outline.table(columns, &report.hosts, ROWS, |outline, it| {
            let denied = if it.would_deny > 0 {
                format!("{} (+{} would be)", it.denied, it.would_deny)
            } else {
                it.denied.to_string()
            };
            let (ports, rules) = (outline.clip(&joined(&it.ports)), outline.theirs(&joined(&it.rules)));
            vec![
                outline.theirs(&it.host),
                ours(ports),
                ours(it.reached),
                ours(it.lookups),
                ours(denied),
                rules,
            ]
        });
    }
    if outline.heading("Pushes and MCP tools", &report.actions) {
        let columns = &["Times", "Outcome", "Operation", "Target", "Rule"];
        outline.table(columns, &report.actions, ROWS, |outline, it| {
            let theirs = [&it.operation, &it.target, &it.rule].map(|text| outline.theirs(text));
            [ours(it.count), ours(it.outcome)].into_iter().chain(theirs).collect()
        });
    }
    if outline.heading("Changed files", &report.changed) {
        outline.table(&["Change", "Path"], &report.changed, ROWS, |outline, it| {
            vec![ours(&it.change), outline.theirs(&it.path)]
        });
    }
    if outline.heading("Quarantined files", &report.quarantined) {
        outline.table(&["Lost by", "Token", "Path"], &report.quarantined, ROWS, |outline, it| {
            [&it.operation, &it.token, &it.path].map(|text| outline.theirs(text)).into()
        });
    }
    if outline.heading("Redactions", &report.redactions) {
        outline.table(&["Times", "Kind", "Stream"], &report.redactions, ROWS, |outline, it| {
            vec![ours(it.count), outline.theirs(&it.kind), outline.theirs(&it.stream)]
        });
    }
    if level == Verbosity::Detailed && outline.heading("Events", &report.events) {
        outline.table(&["At", "Type", "Outcome", "Rule", "Target"], &report.events, 0, |outline, it| {
            let [kind, rule, target] = [&it.kind, &it.rule, &it.target].map(|text| outline.theirs(text));
            let times = if it.times > 1 { format!(", {} times", it.times) } else { String::new() };
            vec![
                ours(format!("+{:.3}", it.at_ms as f64 / 1000.0)),
                kind,
                ours(format!("{}{times}", it.outcome)),
                rule,
                target,
            ]
        });
    }
    outline.blocks
}
