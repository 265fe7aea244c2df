//! `signal_rules`. There are few kinds of target, so every rule is tried on all of them.

use agentsh_base::text::lossy;
use agentsh_policy::signals::{Recipient, signal_name};
use agentsh_policy::{Policy, Rule};

use super::{Section, distinct};
use crate::policy::examples;
use crate::policy::outline::YamlNode;

const SIGKILL: i32 = 9;
const SIGTERM: i32 = 15;
const USUAL_NAME: &[u8] = b"x";
const USUAL_PID: u32 = 4321;

pub struct Signals {
    names: Vec<Vec<u8>>,
    pids: Vec<u32>,
}

impl Signals {
    pub fn new(rules: &[&YamlNode]) -> Self {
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
    pub fn outsider() -> ((&'static str, Recipient), i32) {
        let target =
            Recipient { pid: USUAL_PID, name: USUAL_NAME.to_vec(), same_user: true, ..Recipient::default() };
        (("a process outside the session", target), SIGKILL)
    }
}

impl Section for Signals {
    type Shape = ();
    type Subject = (&'static str, Recipient);
    type Manner = i32;

    fn title(&self) -> &'static str {
        "signal_rules"
    }

    fn entries<'n>(&self, rule: &'n YamlNode) -> Vec<(&'n YamlNode, Vec<()>)> {
        vec![(rule, vec![()])]
    }

    fn manners(&self, _: &YamlNode) -> Vec<i32> {
        distinct([SIGTERM, SIGKILL].into_iter().chain(1..=64))
    }

    fn instances(&self, (): &()) -> Vec<Self::Subject> {
        let inside = || Recipient { in_session: true, same_user: true, ..Recipient::default() };
        let kinds = [
            ("a process of the session", inside()),
            ("itself", Recipient { descent: Some(0), ..inside() }),
            ("a child", Recipient { descent: Some(1), ..inside() }),
            ("a grandchild", Recipient { descent: Some(2), ..inside() }),
            ("a sibling", Recipient { is_sibling: true, ..inside() }),
            ("its parent", Recipient { is_parent: true, ..inside() }),
            Self::outsider().0,
            ("another user's process", Recipient::default()),
            ("a system process", Recipient { is_system: true, ..Recipient::default() }),
        ];
        let mut targets = vec![(
            "init",
            Recipient { pid: 1, name: USUAL_NAME.to_vec(), is_system: true, ..Recipient::default() },
        )];
        for (name, &pid) in
            self.names.iter().flat_map(|name| self.pids.iter().map(move |pid| (name, pid))).take(256)
        {
            targets.extend(
                kinds
                    .iter()
                    .map(|(what, kind)| (*what, Recipient { pid, name: name.clone(), ..kind.clone() })),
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
