//! Holds `docs/reference/system-calls.md` to the filter, for every call that libseccomp has a name for.

use agentsh_broker::Syscall;
use agentsh_sys::ptrace::SyscallEntry;

use super::*;
use crate::tracer::bpf::{self, BpfAction};

const DOC: &str = include_str!("../../../../docs/reference/system-calls.md");
const POLICY: &str = "{version: 1, name: all, file_rules: {paths: /a/**, decision: soft_delete},
    unix_socket_rules: {paths: /a/**, operations: listen, decision: allow}}";

fn sections_naming(name: &str) -> Vec<&'static str> {
    let names = |row: &str| row.split('|').nth(1).is_some_and(|calls| calls.contains(&format!("`{name}`")));
    let sections = DOC.split("\n## ").filter(|section| section.lines().any(names));
    sections.filter_map(|section| section.lines().next()).collect()
}

#[test]
fn every_call_is_treated_as_its_section_says_and_an_unknown_one_is_refused() {
    let (policy, blocklist) = (Policy::imagined(POLICY).unwrap(), Blocklist::default());
    let options = FilterOptions {
        scoped: true,
        is_root: true,
        shows_trash: true,
        has_overlay: true,
        has_fanotify: false,
    };
    let program = compile_for(&policy, &blocklist, options, Wiring::Tracer).unwrap();

    for number in 0..600 {
        let actions = [0, 1, u64::MAX].map(|argument| {
            bpf::run(
                &program,
                &SyscallEntry { architecture: arch::AUDIT_ARCH, number, arguments: [argument; 6] },
            )
        });
        let is_always = |expected: BpfAction| actions.iter().all(|action| *action == expected);
        let is_blocked =
            blocklist.syscalls.contains(&Syscall(number)) || always_blocked().any(|it| it == number);
        let name = Syscall(number).name();
        let agrees = match sections_naming(&name)[..] {
            _ if (337..424).contains(&number) || number > 462 => is_always(BpfAction::Fail(libc::ENOSYS)),
            ["Passed"] => is_always(BpfAction::Allow),
            ["Brokered"] => is_always(BpfAction::Judge) && !is_blocked,
            ["Refused"] => {
                is_always(if is_blocked { BpfAction::Judge } else { BpfAction::Fail(libc::ENOSYS) })
            }
            ["Depending on the arguments"] => !is_blocked,
            [] => name.starts_with("system call"),
            _ => false,
        };
        assert!(agrees, "{name}: {actions:?}, listed under {:?}", sections_naming(&name));
    }
}
