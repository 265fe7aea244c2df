//! `signal_rules`. There are few kinds of target, so every rule is tried on all of them.

use agentsh_base::text::lossy;
use agentsh_policy::signals::{Target, signal_name};
use agentsh_policy::{Policy, Rule};

use super::{Section, distinct};
use crate::policy::examples;
use crate::policy::outline::Node;

const SIGKILL: i32 = 9;
const SIGTERM: i32 = 15;
const USUAL_NAME: &[u8] = b"x";
const USUAL_PID: u32 = 4321;

pub struct Signals {
    names: Vec<Vec<u8>>,
    pids: Vec<u32>,
}

impl Signals {
    pub fn new(rules: &[&Node]) -> Self {
        let words = |key| rules.iter().filter_map(move |rule| rule.get("target")?.word(key));
        let names = words("pattern").flat_map(examples::names).flat_map(|name| examples::of_name(&name));
        let ends = words("min").chain(words("max")).filter_map(|word| word.trim().parse::<u32>().ok());
        let around =
            ends.flat_map(|pid| [pid, pid.saturating_sub(1), pid.saturating_add(1)]).filter(|&pid| pid > 1);
        Self {
            names: distinct([USUAL_NAME.to_vec()].into_iter().chain(names)),
            pids: distinct([USUAL_PID].into_iter().chain(around)),
        }
    }

    /// Another process of the session's user, and the signal that ends it.
    pub fn outsider() -> ((&'static str, Target), i32) {
        let target =
            Target { pid: USUAL_PID, name: USUAL_NAME.to_vec(), same_user: true, ..Target::default() };
        (("a process outside the session", target), SIGKILL)
    }
}

impl Section for Signals {
    type Shape = ();
    type Subject = (&'static str, Target);
    type Manner = i32;

    fn title(&self) -> &'static str {
        "signal_rules"
    }

    fn entries<'n>(&self, rule: &'n Node) -> Vec<(&'n Node, Vec<()>)> {
        vec![(rule, vec![()])]
    }

    fn manners(&self, _: &Node) -> Vec<i32> {
        distinct([SIGTERM, SIGKILL].into_iter().chain(1..=64))
    }

    fn instances(&self, (): &()) -> Vec<Self::Subject> {
        let inside = || Target { in_session: true, same_user: true, ..Target::default() };
        let kinds = [
            ("a process of the session", inside()),
            ("itself", Target { descent: Some(0), ..inside() }),
            ("a child", Target { descent: Some(1), ..inside() }),
            ("a grandchild", Target { descent: Some(2), ..inside() }),
            ("a sibling", Target { is_sibling: true, ..inside() }),
            ("its parent", Target { is_parent: true, ..inside() }),
            Self::outsider().0,
            ("another user's process", Target::default()),
            ("a system process", Target { is_system: true, ..Target::default() }),
        ];
        let mut targets = vec![(
            "init",
            Target { pid: 1, name: USUAL_NAME.to_vec(), is_system: true, ..Target::default() },
        )];
        for (name, &pid) in
            self.names.iter().flat_map(|name| self.pids.iter().map(move |pid| (name, pid))).take(256)
        {
            targets.extend(
                kinds.iter().map(|(what, kind)| (*what, Target { pid, name: name.clone(), ..kind.clone() })),
            );
        }
        targets.rotate_left(1);
        targets
    }

    fn shared(&self, (): &(), (): &()) -> Vec<Self::Subject> {
        self.instances(&())
    }

    fn matching<'p>(&self, policy: &'p Policy, (_, target): &Self::Subject, signal: &i32) -> Vec<&'p Rule> {
        policy.signals.matching(*signal, target).map(|it| &it.rule).collect()
    }

    fn decide<'p>(&self, policy: &'p Policy, (_, target): &Self::Subject, signal: &i32) -> Option<&'p Rule> {
        Some(&policy.signals.decide(*signal, target).rule)
    }

    fn show(&self, (what, target): &Self::Subject, signal: &i32) -> String {
        let name = if target.name == USUAL_NAME {
            String::new()
        } else {
            format!(" called {}", lossy(&target.name))
        };
        let pid = if [1, USUAL_PID].contains(&target.pid) {
            String::new()
        } else {
            format!(" with id {}", target.pid)
        };
        format!("{} to {what}{name}{pid}", signal_name(*signal))
    }
}
