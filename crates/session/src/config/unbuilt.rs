//! Keys that other agentsh daemons act on and this one does not.
//!
//! One that asks for a protection is an error, since its writer would go on believing in it. One that
//! picks a mechanism, tunes one, or would switch a layer off is only named.

use agentsh_policy::yaml::{Spanned, line};

use super::Fault;
use super::document::{Choice, ConfigDocument, InertList, set_to};

fn within<T>(section: &Option<Spanned<T>>, find: impl FnOnce(&T) -> Option<u64>) -> Option<u64> {
    find(&section.as_ref()?.value)
}

/// The line of a choice that is none of `harmless`.
fn other_than(harmless: &[&str], choice: &Choice) -> Option<u64> {
    let is_harmless = |it: &Spanned<String>| harmless.iter().any(|word| word.eq_ignore_ascii_case(&it.value));
    line(choice).filter(|_| !choice.as_ref().is_some_and(is_harmless))
}

fn not_empty(entries: &InertList) -> Option<u64> {
    line(entries).filter(|_| entries.as_ref().is_some_and(|list| !list.value.0.is_empty()))
}

impl ConfigDocument {
    pub fn refuse_missing_protections(&self) -> Result<(), Fault> {
        let Self { server, policies, sandbox, .. } = self;
        let (network, seccomp) = (&sandbox.network, &sandbox.seccomp);
        #[rustfmt::skip]
        let asked = [
            (set_to(true, &server.tls.enabled), "server.tls.enabled", "TLS on the API"),
            (other_than(&["local_tty", "api"], &self.approvals.mode).filter(|_| set_to(false, &self.approvals.enabled).is_none()), "approvals.mode", "a way to answer other than `local_tty` or `api`"),
            (other_than(&["evaluate"], &policies.symlink_escape), "policies.symlink_escape", "a ban on links out of the workspace"),
            (within(&policies.db, |it| other_than(&["off"], &it.unavoidability)), "policies.db.unavoidability", "a database proxy"),
            (within(&network.tls_inspection, |it| set_to(true, &it.enabled)), "sandbox.network.tls_inspection.enabled", "inspection of every TLS connection"),
            (within(&network.rate_limits, |it| set_to(true, &it.enabled)), "sandbox.network.rate_limits.enabled", "rate limits"),
            (within(&network.ebpf, |it| set_to(true, &it.required)), "sandbox.network.ebpf.required", "an eBPF filter"),
            (not_empty(&seccomp.socket_rules), "sandbox.seccomp.socket_rules", "rules by socket type or protocol"),
            (not_empty(&seccomp.mitigation_sets), "sandbox.seccomp.mitigation_sets", "named sets of socket rules"),
            (other_than(&["default", ""], &seccomp.profile), "sandbox.seccomp.profile", "a filter from a file"),
            (other_than(&["enforce", "allow"], &seccomp.shellc.opaque), "sandbox.seccomp.shellc.opaque", "a ban on compound shell commands"),
        ];
        match asked.into_iter().find_map(|(line, key, what)| Some((line?, key, what))) {
            Some((line, key, what)) => {
                Err((line, format!("`{key}` asks for {what}, which this build lacks")))
            }
            None => Ok(()),
        }
    }

    /// The line, name and reason of each, in the file's order.
    pub fn without_effect(&self) -> Vec<(u64, &'static str, &'static str)> {
        const ALWAYS_ON: &str = "this layer is always on";
        const BROKERED: &str = "every connection is judged, with no set-up";
        const OWN_PORTS: &str = "each session's proxy and resolver get free ports of their own";
        const NO_LIMITS: &str = "this build does not limit rates";
        const OFF: &str = "it is off, and this build lacks it";
        const FIXED: &str = "there is nothing to tune";
        let Self { server, policies, sessions, sandbox, development, metrics, approvals, .. } = self;
        let (network, seccomp) = (&sandbox.network, &sandbox.seccomp);
        #[rustfmt::skip]
        let keys = [
            (set_to(false, &server.unix_socket.enabled), "server.unix_socket.enabled", "the shim and the command line need the socket"),
            (line(&server.http.write_timeout), "server.http.write_timeout", "a reply lasts as long as its command may"),
            (line(&server.tls.cert_file).or(line(&server.tls.key_file)).or(line(&server.tls.ca_file)).or(line(&server.tls.client_auth)), "server.tls", OFF),
            (line(&server.grpc.max_recv_msg_size), "server.grpc.max_recv_msg_size", "`server.http.max_request_size` holds for gRPC too"),
            (line(&server.grpc.max_send_msg_size), "server.grpc.max_send_msg_size", FIXED),
            (line(&self.auth.jwt), "auth.jwt", OFF),
            (line(&self.auth.oidc), "auth.oidc", OFF),
            (line(&development.pprof), "development.pprof", "this build has no profiler"),
            (line(&development.debug), "development.debug", FIXED),
            (line(&development.disable_policy), "development.disable_policy", "the policy always holds"),
            (line(&self.llm_storage), "llm_storage", "no request to a model is stored"),
            (line(&self.mount_profiles), "mount_profiles", "no session can ask for one"),
            (line(&self.resource_limits), "resource_limits", "limits are set in a policy, or in `sandbox.limits`"),
            (line(&metrics.include_session_metrics), "metrics.include_session_metrics", FIXED),
            (line(&metrics.include_command_metrics), "metrics.include_command_metrics", FIXED),
            (line(&approvals.notification), "approvals.notification", "questions are listed by `agentsh approve list`"),
            (line(&approvals.storage), "approvals.storage", "answers are kept in the audit log"),
            (line(&policies.reload_interval), "policies.reload_interval", "each new session reads its policy"),
            (line(&sessions.metadata_retention), "sessions.metadata_retention", "`audit.storage` says how long events are kept"),
            (line(&sandbox.namespaces), "sandbox.namespaces", "`sandbox.mode` is the switch"),
            (line(&network.proxy_port_range), "sandbox.network.proxy_port_range", OWN_PORTS),
            (line(&network.dns_upstream), "sandbox.network.dns_upstream", "the machine's own name servers are asked"),
            (line(&network.dns_cache_ttl), "sandbox.network.dns_cache_ttl", FIXED),
            (line(&network.max_connections_per_session), "sandbox.network.max_connections_per_session", NO_LIMITS),
            (line(&network.connection_timeout), "sandbox.network.connection_timeout", FIXED),
            (line(&self.development.verbose_errors), "development.verbose_errors", "errors always name their cause"),
            (line(&self.logging.rotation), "logging.rotation", "the diagnostic log is not rotated"),
            (line(&self.proxy), "proxy", "the model gateway needs no settings"),
            (line(&policies.db), "policies.db", "this build has no database proxy"),
            (line(&sessions.base_dir), "sessions.base_dir", "sessions keep no files there"),
            (line(&sessions.cleanup_interval), "sessions.cleanup_interval", "timeouts are checked every second"),
            (set_to(false, &sandbox.enabled), "sandbox.enabled", ALWAYS_ON),
            (line(&sandbox.unix_sockets), "sandbox.unix_sockets", ALWAYS_ON),
            (line(&sandbox.ptrace), "sandbox.ptrace", "ptrace takes over, with every rule, where seccomp has no listener; `sandbox.mode` is the switch"),
            (line(&sandbox.limits.max_disk_io_mbps), "sandbox.limits.max_disk_io_mbps", NO_LIMITS),
            (line(&sandbox.limits.max_network_mbps), "sandbox.limits.max_network_mbps", NO_LIMITS),
            (line(&sandbox.cgroups.base_path), "sandbox.cgroups.base_path", "sessions' groups are made beneath the daemon's own"),
            (set_to(false, &network.enabled), "sandbox.network.enabled", ALWAYS_ON),
            (line(&network.intercept_mode), "sandbox.network.intercept_mode", BROKERED),
            (line(&network.transparent), "sandbox.network.transparent", BROKERED),
            (line(&network.ebpf), "sandbox.network.ebpf", BROKERED),
            (line(&network.proxy_listen_addr), "sandbox.network.proxy_listen_addr", OWN_PORTS),
            (line(&network.proxy_port), "sandbox.network.proxy_port", OWN_PORTS),
            (line(&network.dns_port), "sandbox.network.dns_port", OWN_PORTS),
            (line(&network.tls_inspection), "sandbox.network.tls_inspection", "the policy says which hosts are inspected"),
            (line(&network.rate_limits), "sandbox.network.rate_limits", OFF),
            (set_to(false, &seccomp.enabled), "sandbox.seccomp.enabled", ALWAYS_ON),
            (line(&seccomp.mode), "sandbox.seccomp.mode", ALWAYS_ON),
            (line(&seccomp.profile), "sandbox.seccomp.profile", "there is one filter, and `sandbox.seccomp.syscalls` adjusts it"),
            (line(&seccomp.execve), "sandbox.seccomp.execve", "every program is judged, with all its arguments"),
            (line(&seccomp.file_monitor), "sandbox.seccomp.file_monitor", ALWAYS_ON),
            (line(&seccomp.unix_socket), "sandbox.seccomp.unix_socket", ALWAYS_ON),
            (line(&seccomp.shellc.opaque), "sandbox.seccomp.shellc.opaque", "each program of a script is judged as it starts"),
            (line(&seccomp.mitigation_dirs), "sandbox.seccomp.mitigation_dirs", "this build has no named sets of socket rules"),
        ];
        let mut found: Vec<_> =
            keys.into_iter().filter_map(|(line, key, why)| Some((line?, key, why))).collect();
        found.sort_unstable();
        found
    }
}
