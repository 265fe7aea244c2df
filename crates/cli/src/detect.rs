//! `agentsh detect`. Provisioners parse stderr if there is any, so it prints only to stdout.

use agentsh_session::config::Mode;
use agentsh_session::detect::{Findings, Trial, examine};
use anyhow::Result;
use serde_json::{Value, json};

use crate::args::DetectFormat;
use crate::print;

/// A backend's name, what it gives, and the trial that proves it.
type BackendRow<'a> = (&'static str, &'static str, &'a Trial);

/// The first of its backends that held is active, and earns its share of the weight, in fifths.
struct Domain<'a> {
    name: &'static str,
    weight: u32,
    backends: Vec<(BackendRow<'a>, u32)>,
}

struct Tip {
    feature: &'static str,
    is_unproved: bool,
    impact: &'static str,
    action: &'static str,
}

pub fn report(format: DetectFormat) -> Result<()> {
    crate::server::harden()?;
    let runtime = crate::runtime()?;
    let findings = runtime.block_on(examine());
    runtime.shutdown_background();
    match format {
        DetectFormat::Json => crate::print_json(&describe(&findings)),
        DetectFormat::Yaml => print(serde_saphyr::to_string(&describe(&findings))?.trim_end()),
        DetectFormat::Table => print(table(&findings).trim_end()),
    }
}

impl Domain<'_> {
    fn active(&self) -> Option<&(BackendRow<'_>, u32)> {
        self.backends.iter().find(|((.., trial), share)| trial.held() && *share > 0)
    }

    fn score(&self) -> u32 {
        self.active().map_or(0, |(_, share)| self.weight * share / 5)
    }
}

fn domains(found: &Findings) -> [Domain<'_>; 5] {
    let Findings { listener, ptrace, static_filter, landlock, overlay, cgroups, accounting, .. } = found;
    let alone = if static_filter.held() { 2 } else { 0 };
    #[rustfmt::skip]
    let domains = [
        ("File Protection", 25, vec![
            (("seccomp-files", "file rules and the trash, over a seccomp listener", listener), 5),
            (("ptrace-files", "the same over ptrace", ptrace), 5),
            (("landlock", "the kernel's floor under file rules", landlock), alone),
            (("fuse", "the workspace overlay", overlay), 0),
        ]),
        ("Command Control", 25, vec![
            (("seccomp-execve", "command rules at any depth, over a seccomp listener", listener), 5),
            (("ptrace", "the same over ptrace", ptrace), 5),
        ]),
        ("Network", 20, vec![
            (("seccomp-network", "network rules, over a seccomp listener", listener), 5),
            (("ptrace-network", "the same over ptrace", ptrace), 5),
        ]),
        ("Resource Limits", 15, vec![
            (("cgroups", "memory, CPU and process limits, by the kernel", cgroups), 5),
            (("accounting", "the same by counting", accounting), 3),
        ]),
        ("Isolation", 15, vec![
            (("seccomp-blocklist", "blocked system calls and socket families", static_filter), 5),
            (("ptrace-blocklist", "the same over ptrace", ptrace), 5),
        ]),
    ];
    domains.map(|(name, weight, backends)| Domain { name, weight, backends })
}

fn tips(found: &Findings) -> Vec<Tip> {
    let mode = found.mode();
    let without_listener = match mode {
        Mode::Ptrace => "sessions run in `ptrace` mode, which has the same rules and trash but is slower",
        Mode::LandlockOnly => "sessions run in `landlock-only` mode, and name the rules that do not hold",
        _ => "sessions run in `minimal` mode, which is no sandbox",
    };
    let tip = |feature, impact, action| Tip { feature, is_unproved: false, impact, action };
    #[rustfmt::skip]
    let tips = [
        (!found.listener.held(), tip("seccomp", without_listener,
            "use Linux 5.10 or later, where no other program has taken the listener and no profile refuses its ioctls")),
        (!mode.has_brokers(), tip("ptrace", "nothing can stand in for the listener",
            "allow ptrace in the seccomp profile, add CAP_SYS_PTRACE, or set kernel.yama.ptrace_scope to 1 or less")),
        (!found.landlock.held(), tip("landlock",
            if mode.has_brokers() { "the brokers have no floor under them" } else { "no file rule holds" },
            "use Linux 5.13 or later, with landlock among its security modules")),
        (found.listener.held() && !found.overlay.held(), Tip { is_unproved: found.overlay_is_likely, ..tip("fuse",
            "sessions run in `landlock` mode, with the same rules and trash but no --review",
            "run the daemon as root, with /dev/fuse and CAP_SYS_ADMIN, or pass --mode full to try a user namespace") }),
        (!found.cgroups.held(), tip("cgroups",
            if found.accounting.held() { "limits are kept by counting, and can be overshot briefly" } else { "memory, process and CPU limits do not hold" },
            "give the daemon a writable cgroup of its own, as `systemd-run --scope -p Delegate=yes` does")),
    ];
    tips.into_iter().filter_map(|(applies, tip)| applies.then_some(tip)).collect()
}

fn detail(trial: &Trial) -> &str {
    let (Ok(text) | Err(text)) = &trial.outcome;
    text
}

fn is_unproved(found: &Findings) -> bool {
    found.mode() == Mode::Full && !found.overlay.held()
}

fn describe(found: &Findings) -> Value {
    let domains = domains(found);
    let names = |held: bool| -> Vec<_> {
        let backends = domains.iter().flat_map(|domain| &domain.backends);
        backends.filter_map(|((name, _, trial), _)| (trial.held() == held).then_some(name)).collect()
    };
    let backend = |((name, description, trial), _): &(BackendRow<'_>, u32)| {
        json!({
            "name": name, "available": trial.held(), "detail": detail(trial), "description": description,
            "check_method": "trial", "duration_ms": trial.took.as_millis() as u64,
        })
    };
    let file_enforcement = match found.mode() {
        Mode::Full | Mode::Landlock => "seccomp-notify",
        Mode::Ptrace => "ptrace",
        Mode::LandlockOnly => "landlock",
        Mode::Minimal => "none",
    };
    json!({
        "platform": "linux",
        "security_mode": found.mode().name(),
        "unproved": Vec::from_iter(is_unproved(found).then_some("fuse")),
        "protection_score": domains.iter().map(Domain::score).sum::<u32>(),
        "domains": domains.iter().map(|domain| json!({
            "name": domain.name, "weight": domain.weight, "score": domain.score(),
            "active": domain.active().map_or("none", |((name, ..), _)| name),
            "backends": domain.backends.iter().map(backend).collect::<Vec<_>>(),
        })).collect::<Vec<_>>(),
        "capabilities": {
            "seccomp": found.static_filter.held(), "seccomp_basic": found.static_filter.held(),
            "seccomp_user_notify": found.listener.held(), "ptrace": found.ptrace.held(),
            "landlock": found.landlock.held(), "landlock_abi": found.landlock_version.map_or(0, |it| it.number()),
            "landlock_network": found.landlock_version.is_some_and(|it| it.governs_tcp()),
            "fuse": found.overlay.held(), "fanotify": found.fanotify.held(), "ebpf": false, "pid_namespace": false,
            "cgroups_v2": found.cgroups.held() && found.cgroups_are_unified,
            "capabilities_drop": found.accounting.held() || found.mode() > Mode::Minimal,
            "file_enforcement": file_enforcement,
        },
        "summary": { "available": names(true), "unavailable": names(false) },
        "tips": tips(found).iter().map(|tip| json!({
            "feature": tip.feature, "status": if tip.is_unproved { "unproved" } else { "unavailable" },
            "impact": tip.impact, "action": tip.action,
        })).collect::<Vec<_>>(),
    })
}

fn table(found: &Findings) -> String {
    let mut lines = format!(
        "Security mode: {}{}\nProtection score: {}/100\n\n",
        found.mode().name(),
        if is_unproved(found) { " (for a root daemon; not proved)" } else { "" },
        domains(found).iter().map(Domain::score).sum::<u32>()
    );
    for (name, trial) in [
        ("seccomp listener", &found.listener),
        ("ptrace", &found.ptrace),
        ("seccomp filter", &found.static_filter),
        ("landlock", &found.landlock),
        ("fanotify", &found.fanotify),
        ("fuse", &found.overlay),
        ("cgroups", &found.cgroups),
        ("accounting", &found.accounting),
    ] {
        let mark = if trial.held() { "yes" } else { "no" };
        lines += &format!("{name:<17} {mark:<3} {:>5} ms  {}\n", trial.took.as_millis(), detail(trial));
    }
    for Tip { feature, impact, action, .. } in tips(found) {
        lines += &format!("\nWithout {feature}, {impact}. To get it, {action}.");
    }
    lines
}
