//! What a client's arguments ask it to do.

use super::line::{OptionStyle, Options};
use super::{Client, Install, Line, Task, is_in};

/// How many ways of reading one line are tried.
const MAX_READINGS: usize = 16;

pub(crate) struct Parsed {
    pub task: Task,
    /// As the tables spell it.
    pub verb: String,
    pub line: Line,
}

enum Reading {
    Idle,
    /// It has no verb, since an option may have taken that for its value.
    Empty,
    Work(Task, String),
}

/// Too many unknown options stand before the verb or the program.
pub(crate) struct TooAmbiguous;

impl Install {
    pub(crate) fn task_of(&self, verb: &str) -> Option<Task> {
        self.client.grammar().verbs.iter().find(|(_, verbs)| is_in(verbs, verb)).map(|&(task, _)| task)
    }

    /// Each way to read the line in which it may install something. There are several only if it matters
    /// whether an unknown option takes a value.
    pub(crate) fn readings(&self) -> Result<Vec<Parsed>, TooAmbiguous> {
        if self.environment.is_some() {
            return Ok(vec![Parsed { task: Task::Environment, verb: String::new(), line: Line::default() }]);
        }
        let (mut waiting, mut readings, mut has_known_verb) = (vec![Vec::new()], Vec::new(), false);
        for _ in 0..MAX_READINGS {
            let Some(guesses) = waiting.pop() else { break };
            let mut line = self.line(&guesses);
            let reading = self.read(&mut line);
            let later = line.doubts.iter().filter(|&option| guesses.last() < Some(option));
            waiting.extend(later.map(|&option| [&guesses[..], &[option]].concat()));
            has_known_verb |= !matches!(reading, Reading::Empty | Reading::Work(Task::Unknown, _));
            if let Reading::Work(task, verb) = reading {
                readings.push(Parsed { task, verb, line });
            }
        }
        readings.retain(|parsed| parsed.task != Task::Unknown || !has_known_verb);
        if waiting.is_empty() { Ok(readings) } else { Err(TooAmbiguous) }
    }

    fn line(&self, guesses: &[usize]) -> Line {
        let grammar = self.client.grammar();
        let spelling = match self.client {
            Client::Npm => OptionStyle::Loose,
            Client::Pip => OptionStyle::Abbreviated,
            _ => OptionStyle::Exact,
        };
        let parse = |valued: &[&str]| {
            Line::parse(&self.arguments, &Options::new(valued, grammar.flags, spelling), guesses)
        };
        let mut line = parse(&[grammar.valued]);
        // Some options take a value only with some verbs.
        let verb = self.implied_verb.as_deref().or(line.operands().next());
        match (self.client, verb) {
            (Client::Npm, _) if self.implied_verb.is_some() => return parse(&[grammar.valued, "-p"]),
            (Client::Bun, Some("x")) => line = parse(&[grammar.valued, "-p"]),
            (Client::Uv, Some("pip")) => line = parse(&[grammar.valued, "-e --editable --no-binary"]),
            (Client::Uv, Some(verb)) if verb != "run" => line = parse(&[grammar.valued, "--script"]),
            // To `workspaces foreach`, `-p` is a flag.
            (Client::Yarn, Some("workspaces")) => line = parse(&[&grammar.valued.replace(" -p ", " ")]),
            _ => {}
        }
        if matches!(self.client, Client::Npm | Client::Pnpm | Client::Yarn) {
            line.join_flag_values();
        }
        line
    }

    /// npm takes `installTest` for `install-test`, and any beginning of a verb that fits no other.
    fn npm_verb(&self, word: String) -> String {
        let grammar = self.client.grammar();
        let dashed =
            |it: char| it.is_ascii_uppercase().then_some('-').into_iter().chain([it.to_ascii_lowercase()]);
        let word: String = word.chars().flat_map(dashed).collect();
        let working = grammar.verbs.iter().flat_map(|(_, verbs)| verbs.split_ascii_whitespace());
        let working = working.filter_map(|verb| verb.split('.').next()).map(|verb| (verb, false));
        let all = working.chain(grammar.idle.split_ascii_whitespace().map(|verb| (verb, true)));
        // Which beginnings fit two verbs depends on npm's version, so one that installs is preferred.
        let fitting = all.filter(|(verb, _)| verb.starts_with(&word) && !word.is_empty());
        let best = fitting.min_by_key(|&(verb, is_idle)| (verb != word, is_idle, verb.len()));
        best.map_or(word.clone(), |(verb, _)| verb.to_owned())
    }

    /// Takes the verb out of `line`, with any words before it that only say where it is to run.
    fn verb(&self, line: &mut Line) -> Option<String> {
        if let Some(verb) = &self.implied_verb {
            return Some(verb.clone());
        }
        let verbs = || self.client.grammar().verbs.iter().flat_map(|(_, it)| it.split_ascii_whitespace());
        // The bound keeps a line of nothing but such words from taking long.
        for _ in 0..8 {
            let mut verb = line.take_verb()?;
            if self.client == Client::Npm {
                verb = self.npm_verb(verb);
            }
            if verbs().any(|known| known.split_once('.').is_some_and(|(first, _)| first == verb)) {
                verb = format!("{verb}.{}", line.take_verb().unwrap_or_default());
            }
            match (self.client, verb.as_str()) {
                (Client::Pnpm, "recursive" | "multi" | "m" | "pm") | (Client::Yarn, "workspaces.foreach") => {
                }
                (Client::Pnpm, "with") | (Client::Yarn, "workspace") => _ = line.take_verb()?,
                _ => return Some(verb),
            }
        }
        Some(String::new())
    }

    fn read(&self, line: &mut Line) -> Reading {
        let (client, idle) = (self.client, self.client.grammar().idle);
        let is_bare_yarn = client == Client::Yarn && line.operands().next().is_none();
        let implied = || (is_bare_yarn && !line.has("-v --version")).then(|| "install".to_owned());
        let Some(verb) = implied().or_else(|| self.verb(line)) else { return Reading::Empty };
        let (first, second) = verb.split_once('.').unwrap_or((&verb, "?"));
        let mut task = match (client, self.task_of(&verb)) {
            (Client::Pnpm, None) if verb == "audit" && line.has("--fix") => Task::Sync,
            (Client::Yarn, None) if verb == "pack" && line.has("--install-if-needed") => Task::Sync,
            (Client::Uv, None) if verb == "workspace" && line.has("--sync") => Task::Sync,
            // It runs a file or a program text.
            (Client::Bun, None) if verb.contains(['.', '/']) || line.has("-e --eval --print -p") => {
                return Reading::Idle;
            }
            (_, None) if is_in(idle, &verb) || is_in(idle, first) || second.is_empty() => {
                return Reading::Idle;
            }
            (_, task) => task.unwrap_or(Task::Unknown),
        };
        let is_global = line.has("-g --global") || line.values("--location").any(|it| it == "global");
        let is_frozen =
            line.has("--frozen-lockfile --immutable") && !line.has("--no-frozen-lockfile --no-immutable");
        let is_upgrade = is_in("update u up upgrade udpate", &verb);
        match task {
            // Unlike npx, npm takes the options that follow the program for its own.
            Task::Run if client == Client::Npm && self.implied_verb.is_none() => line.keep_first_operand(),
            Task::Run | Task::Create | Task::SyncAndRun => line.end_at_operand(),
            Task::Sync => line.end_at_divider(),
            Task::Add if is_global => task = Task::Alone,
            Task::Change if is_global && is_upgrade => task = Task::Upgrade,
            Task::Change if is_global => return Reading::Idle,
            Task::Add if client != Client::Npm && is_frozen && line.operands().next().is_none() => {
                task = Task::Locked;
            }
            _ => {}
        }
        let is_bare = line.operands().next().is_none();
        let does_nothing = match task {
            Task::Run if line.has("--no-install --no") && !line.has("-y --yes") => true,
            // npm may have been told of a package in its settings.
            Task::Run if client == Client::Npm && line.has("-c --call") => false,
            Task::Run | Task::Create => is_bare && !line.has("-p --package --from"),
            Task::Link => is_bare,
            Task::Sync if verb == "version" => is_bare && !line.has("--bump"),
            _ => false,
        };
        // After an operand it may be meant for another program, or be taken back.
        let asks_for_help = line.has("-h --help") && !line.has("--no-help") && is_bare;
        if does_nothing || asks_for_help { Reading::Idle } else { Reading::Work(task, verb) }
    }
}
