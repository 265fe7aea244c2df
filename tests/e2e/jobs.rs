//! A coding agent's day. Each job in `jobs/*.yml` runs with real tools, once natively and once in a session.
//!
//! It must give the native result with no line of ours, or be a listed guard whose message names its rule and a way
//! forward. `JOBS='TEXT|TEXT'` runs only those whose table or name holds one of these.

use std::path::Path;

use serde::Deserialize;

use crate::harness::{Machine, Ran, User, quote};

const TABLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/e2e/jobs");

/// Each job starts with a new home folder, and in `~/code/app`, a repository with one commit.
const TEMPLATE: &str = r#"set -e; cd; cp -rT /etc/skel .; mkdir -p code/app/src; cd code/app
git config --global user.name Dev; git config --global user.email dev@example.test
git config --global init.defaultBranch main; git config --global protocol.file.allow always
printf '%s\n' update-notifier=false fund=false audit=false > ~/.npmrc
echo 'def add(a, b): return a + b' > src/calc.py; echo '# Notes' | tee AGENTS.md > README.md
printf '%s\n' .env node_modules __pycache__ > .gitignore
git init -q; git add .; git commit -qm first; cd; tar cf /var/tmp/home.tar --exclude=.toolchain ."#;
const RESET: &str = "set -e; cd; chmod -R u+rwX $(ls -A | grep -vx .toolchain)
find ~ /tmp /workspace -mindepth 1 -maxdepth 1 ! -name .toolchain -user $(id -u) -exec rm -rf {} +
tar xf /var/tmp/home.tar; cd code/app";
const FIXED_TIMES: &str = "export GIT_{AUTHOR,COMMITTER}_DATE=2020-01-02T00:00:00Z";

/// The scripts run in bash, which stops at the first error.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Job {
    name: String,
    /// What the user has done beforehand. The job starts in the folder in which this ends, with what it exports.
    #[serde(default)]
    before: String,
    job: String,
    /// What the user looks at afterwards.
    #[serde(default)]
    after: String,
    /// For `agentsh run`.
    #[serde(default)]
    options: String,
    /// The rule that refuses the job.
    guard: Option<String>,
    /// What the job prints where that is meant to differ from the native result.
    prints: Option<String>,
    /// Part of the one line that we add.
    says: Option<String>,
    /// `root` or `user`, if it makes no sense for the other.
    only: Option<String>,
    /// It takes seconds, or a tool that `make test` does not install.
    #[serde(default)]
    slow: bool,
}

fn jobs() -> Vec<Job> {
    let mut tables: Vec<_> = Path::new(TABLES).read_dir().unwrap().map(|it| it.unwrap().path()).collect();
    tables.sort();
    let read = |table: &Path| {
        let label = table.file_stem().unwrap().to_str().unwrap().to_owned();
        let jobs: Vec<Job> = agentsh_policy::yaml::parse(&label, &std::fs::read(table).unwrap()).unwrap();
        jobs.into_iter().map(move |job| Job { name: format!("{label}: {}", job.name), ..job })
    };
    tables.iter().flat_map(|table| read(table)).collect()
}

impl Job {
    fn is_for(&self, user: User) -> bool {
        match self.only.as_deref() {
            None => true,
            Some("root") => user == User::Root,
            Some("user") => user == User::Dev,
            Some(other) => panic!("{}: `only` cannot be {other}", self.name),
        }
    }

    fn run(&self, machine: &Machine, user: User, wrapper: &str) -> Ran {
        let Self { before, job, after, .. } = self;
        let job = quote(&format!("set -eo pipefail\n{job}"));
        let script = format!(
            "{FIXED_TIMES}; {RESET}\n{before}\nstatus=0; timeout -k 5 150 {wrapper} bash -c {job} || status=$?\n{after}\nexit $status"
        );
        machine.sh(user, &script)
    }

    /// What is wrong with the session's result, if anything is.
    fn fault(&self, native: &Ran, session: &Ran) -> Option<&'static str> {
        let (ours, others): (Vec<_>, Vec<_>) =
            session.stderr.lines().partition(|it| it.starts_with("agentsh:"));
        if native.code != 0 {
            return Some("it fails natively");
        }
        if let Some(rule) = &self.guard {
            let named = ours.iter().filter_map(|line| line.split_once(&format!("(rule={rule})")));
            let has_advice = named.into_iter().any(|(_, rest)| rest.contains("]: "));
            return (session.code == 0 || !has_advice || session.stdout.contains("SECRET"))
                .then_some("it is not refused by its guard, with a way forward");
        }
        let is_said = |part: &String| matches!(ours[..], [line] if line.contains(part.as_str()));
        let expected = self.prints.as_ref().unwrap_or(&native.stdout);
        [
            (expected.trim().is_empty(), "it prints nothing to compare"),
            (session.code != 0, "it fails in a session"),
            (session.stdout.trim_end() != expected.trim_end(), "its output differs"),
            (!self.says.as_ref().map_or(ours.is_empty(), is_said), "our lines are not the expected ones"),
            (others != Vec::from_iter(native.stderr.lines()), "its stderr differs"),
        ]
        .into_iter()
        .find_map(|(holds, fault)| holds.then_some(fault))
    }
}

/// A machine with what `scripts/install-job-tools` has installed.
fn machine_with_tools() -> Machine {
    let folder = Path::new(env!("CARGO_BIN_EXE_agentsh")).parent().unwrap().with_file_name("job-tools");
    let machine = Machine::with_agents(&folder.canonicalize().expect("run scripts/install-job-tools first"));
    machine.root("ln -sf /opt/agents/{node_modules/.bin,python/bin}/* /usr/local/bin").ok();
    machine
}

fn machine_for(user: User, slow: bool) -> Machine {
    let machine = if slow { machine_with_tools() } else { Machine::new() };
    machine.root("chown dev: /workspace; /opt/test/publish").ok();
    machine.sh(user, &format!("{FIXED_TIMES}; {TEMPLATE}")).ok();
    machine
}

fn day(user: User, slow: bool) {
    let chosen = std::env::var("JOBS").unwrap_or_default();
    let mut jobs = jobs();
    assert!(jobs.len() >= 100, "only {} jobs were found", jobs.len());
    jobs.retain(|job| {
        job.slow == slow && job.is_for(user) && chosen.split('|').any(|it| job.name.contains(it))
    });
    // A job may change its machine, so the two runs have one each.
    let (plain, governed) = (machine_for(user, slow), machine_for(user, slow));
    let mut faults = Vec::new();
    for job in &jobs {
        let native = job.run(&plain, user, "");
        let session = job.run(&governed, user, &format!("agentsh run {} --", job.options));
        if let Some(fault) = job.fault(&native, &session) {
            let shown = |ran: &Ran| format!("status {}, stdout {:?}\n{}", ran.code, ran.stdout, ran.stderr);
            println!("-- {}: {fault}\nnative: {}session: {}", job.name, shown(&native), shown(&session));
            faults.push(&job.name);
        }
    }
    assert!(faults.is_empty(), "{} of {} jobs went wrong: {faults:#?}", faults.len(), jobs.len());
}

#[test]
fn quick_jobs_work_as_root() {
    day(User::Root, false);
}

#[test]
fn quick_jobs_work_as_a_user() {
    day(User::Dev, false);
}

#[test]
#[ignore = "run by `make test-jobs`"]
fn slow_jobs_work_as_root() {
    day(User::Root, true);
}

#[test]
#[ignore = "run by `make test-jobs`"]
fn slow_jobs_work_as_a_user() {
    day(User::Dev, true);
}
