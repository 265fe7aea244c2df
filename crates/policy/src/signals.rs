//! Signal rules.

use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::environment::NamePattern;
use crate::load::Compiler;
use crate::rule::{Decision, Rule};
use crate::{LoadError, ValueError, document, keywords};

/// Linux's numbering on x86-64 and AArch64, from 1.
const NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE",
    "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ",
    "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

const GROUPS: [(&str, &[&str]); 4] = [
    ("@FATAL", &["KILL", "TERM", "QUIT", "ABRT"]),
    ("@JOB", &["STOP", "CONT", "TSTP", "TTIN", "TTOU"]),
    ("@RELOAD", &["HUP", "USR1", "USR2"]),
    ("@IGNORE", &["CHLD", "URG", "WINCH"]),
];

pub fn signal_name(signal: i32) -> String {
    let name = usize::try_from(signal - 1).ok().and_then(|index| NAMES.get(index));
    name.map_or_else(|| format!("signal {signal}"), |name| format!("SIG{name}"))
}

/// Bit `n - 1` stands for signal `n`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SignalSet(u64);

impl SignalSet {
    fn contains(self, signal: i32) -> bool {
        (1..=64).contains(&signal) && self.0 >> (signal - 1) & 1 == 1
    }
}

crate::scalars!(SignalSet);

impl FromStr for SignalSet {
    type Err = ValueError;

    fn from_str(word: &str) -> Result<Self, ValueError> {
        let upper = word.trim().to_ascii_uppercase();
        let bit = |name: &str| NAMES.iter().position(|known| *known == name).map(|index| 1_u64 << index);
        if upper == "@ALL" || upper == "*" {
            return Ok(Self(u64::MAX));
        }
        if let Some((_, members)) = GROUPS.iter().find(|(group, _)| *group == upper) {
            return Ok(Self(members.iter().filter_map(|name| bit(name)).sum()));
        }
        if let Ok(number @ 1..=64) = upper.parse::<u32>() {
            return Ok(Self(1 << (number - 1)));
        }
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        bit(name).map(Self).ok_or_else(|| ValueError::unknown("signal", name, &NAMES))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum TargetKind {
    Own,
    Children,
    Descendants,
    Siblings,
    Session,
    Parent,
    External,
    System,
    User,
    Process,
    PidRange,
}

keywords!(
    TargetKind,
    "target type",
    [
        ("self", Self::Own),
        ("children", Self::Children),
        ("descendants", Self::Descendants),
        ("siblings", Self::Siblings),
        ("session", Self::Session),
        ("parent", Self::Parent),
        ("external", Self::External),
        ("system", Self::System),
        ("user", Self::User),
        ("process", Self::Process),
        ("pid_range", Self::PidRange),
    ]
);

/// A process, as it stands to the sender of a signal.
#[derive(Debug, Clone, Default)]
pub struct Recipient {
    pub pid: u32,
    pub name: Vec<u8>,
    /// Generations below the sender: 0 for itself, 1 for a child.
    pub descent: Option<usize>,
    pub is_parent: bool,
    pub is_sibling: bool,
    pub in_session: bool,
    pub same_user: bool,
    /// Init or a kernel thread.
    pub is_system: bool,
}

#[derive(Debug)]
pub struct SignalRule {
    pub rule: Rule,
    /// The signal that `redirect` sends instead.
    pub replacement: Option<i32>,
    signals: SignalSet,
    kind: Option<TargetKind>,
    name: Option<NamePattern>,
    pids: RangeInclusive<u32>,
}

impl SignalRule {
    fn covers(&self, target: &Recipient) -> bool {
        let related = self.kind.is_none_or(|kind| match kind {
            TargetKind::Own => target.descent == Some(0),
            TargetKind::Children => target.descent == Some(1),
            TargetKind::Descendants => target.descent.is_some_and(|generations| generations > 0),
            TargetKind::Siblings => target.is_sibling,
            TargetKind::Session => target.in_session,
            TargetKind::Parent => target.is_parent,
            TargetKind::External => !target.in_session,
            TargetKind::System => target.is_system,
            TargetKind::User => !target.in_session && target.same_user,
            TargetKind::Process | TargetKind::PidRange => true,
        });
        related
            && self.pids.contains(&target.pid)
            && self.name.as_ref().is_none_or(|name| name.matches(&target.name))
    }

    fn fallback(decision: Decision, file: &str) -> Self {
        let rule = Rule::fallback("signals", decision, file);
        Self {
            rule,
            replacement: None,
            signals: SignalSet(u64::MAX),
            kind: None,
            name: None,
            pids: 0..=u32::MAX,
        }
    }
}

#[derive(Debug)]
pub struct SignalRules {
    rules: Vec<SignalRule>,
    within: SignalRule,
    beyond: SignalRule,
}

impl SignalRules {
    pub fn decide(&self, signal: i32, target: &Recipient) -> &SignalRule {
        let default = if target.in_session { &self.within } else { &self.beyond };
        self.matching(signal, target).next().unwrap_or(default)
    }

    /// Every rule that covers this signal to `target`, in order.
    pub fn matching(&self, signal: i32, target: &Recipient) -> impl Iterator<Item = &SignalRule> {
        self.rules.iter().filter(move |rule| rule.signals.contains(signal) && rule.covers(target))
    }

    pub fn each(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().map(|it| &it.rule)
    }

    pub fn mentions(&self, signal: i32) -> bool {
        self.rules.iter().any(|rule| rule.signals.contains(signal))
    }

    pub(crate) fn compile(compiler: &mut Compiler<'_>) -> Result<Self, LoadError> {
        let section = ("signal_rules", [Decision::Redirect, Decision::Absorb].as_slice());
        Ok(Self {
            rules: compiler.section(section, |document| &document.signal_rules, compile_rule)?,
            within: SignalRule::fallback(Decision::Allow, compiler.file),
            beyond: SignalRule::fallback(Decision::Deny, compiler.file),
        })
    }
}

fn compile_rule(
    compiler: &mut Compiler<'_>,
    written: &document::SignalRule,
    rule: Rule,
) -> Result<SignalRule, ValueError> {
    let replacement = written.redirect_to.map(|word| word.0.0);
    if (rule.decision == Decision::Redirect) != replacement.is_some()
        || replacement.is_some_and(|set| set.count_ones() != 1)
    {
        return Err("`decision: redirect` goes with a `redirect_to` that names one signal".into());
    }
    let target = written.target.as_ref();
    let kind = target.map(|target| target.kind.0);
    let name = target.and_then(|target| target.pattern.clone()).map(|word| word.0);
    let (min, max) = target.map_or((None, None), |target| (target.min, target.max));
    if kind == Some(TargetKind::Process) && name.is_none() {
        return Err("a `process` target needs a `pattern`".into());
    }
    let pids = min.map_or(0, |count| count.0.0)..=max.map_or(u32::MAX, |count| count.0.0);
    if pids.is_empty() || (kind == Some(TargetKind::PidRange) && min.is_none() && max.is_none()) {
        return Err("a `pid_range` target needs `min` or `max`, in that order".into());
    }
    let listed = compiler.selector(&rule, "signals", &written.signals);
    let signals = SignalSet(listed.map_or(u64::MAX, |sets| sets.iter().fold(0, |all, set| all | set.0)));
    let replacement = replacement.map(|set| set.trailing_zeros().cast_signed() + 1);
    Ok(SignalRule { rule, replacement, signals, kind, name, pids })
}
