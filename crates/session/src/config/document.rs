//! The config file as it is written.

use std::collections::BTreeMap;
use std::path::PathBuf;

use agentsh_audit::export::{AuditConfig, Watchtower};
use agentsh_broker::{BlockAction, Family, Syscall};
use agentsh_egress::feeds::FeedsConfig;
use agentsh_policy::yaml::{Count, Flag, Ignored, Inert, List, Span, Spanned, Word, Words, line, present};
use schemars::JsonSchema;
use serde::Deserialize;

use super::api::{AuthType, ListenAddr, RequestSize, UrlPath};
use super::{FuseConfig, LogFormat, LogLevel, Mode, ModeChoice};

pub type Switch = Option<Spanned<Word<Flag>>>;
pub type Choice = Option<Spanned<String>>;
pub type InertList = Option<Spanned<List<Ignored>>>;

macro_rules! sections {
    ($($name:ident { $($(#[$how:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Default, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        #[allow(dead_code, reason = "some keys are only listed, so that a misspelt one is caught")]
        pub struct $name { $($(#[$how])* pub $field: $type),* }
    )*};
}

sections! {
    ConfigDocument {
        server: ServerKeys,
        auth: Auth,
        development: Development,
        health: Health,
        metrics: MetricsKeys,
        workspace: Option<PathBuf>,
        policies: Policies,
        sessions: Sessions,
        audit: AuditConfig,
        watchtower: Watchtower,
        sandbox: SandboxKeys,
        minimum_security_mode: Option<Spanned<Word<Mode>>>,
        threat_feeds: FeedsConfig,
        dlp: agentsh_dlp::DlpConfig,
        package_checks: agentsh_packages::ChecksConfig,
        approvals: ApprovalsKeys,
        logging: Logging,
        proxy: Inert,
        llm_storage: Inert,
        mount_profiles: Inert,
        resource_limits: Inert,
    }
    ServerKeys { unix_socket: UnixSocket, http: Http, grpc: Grpc, tls: Tls }
    UnixSocket { path: Option<PathBuf>, enabled: Switch, permissions: Choice }
    Http {
        enabled: Switch,
        addr: Option<Word<ListenAddr>>,
        read_timeout: Option<Spanned<Word<Span>>>,
        max_request_size: Option<Word<RequestSize>>,
        write_timeout: Inert,
    }
    Grpc { enabled: Switch, addr: Option<Spanned<Word<ListenAddr>>>, max_recv_msg_size: Inert, max_send_msg_size: Inert }
    Tls { enabled: Switch, cert_file: Inert, key_file: Inert, ca_file: Inert, client_auth: Inert }
    Auth { r#type: Option<Spanned<Word<AuthType>>>, api_key: KeyFileKeys, jwt: Inert, oidc: Inert }
    KeyFileKeys { keys_file: Option<Spanned<PathBuf>>, header_name: Option<Word<http::header::HeaderName>> }
    Development { disable_auth: Word<Flag>, verbose_errors: Inert, pprof: Inert, debug: Inert, disable_policy: Inert }
    Logging { level: Word<LogLevel>, format: Word<LogFormat>, output: Option<PathBuf>, rotation: Inert }
    Health { path: Option<Word<UrlPath>>, readiness_path: Option<Word<UrlPath>> }
    MetricsKeys { enabled: Switch, path: Option<Word<UrlPath>>, include_session_metrics: Inert, include_command_metrics: Inert }
    ApprovalsKeys { enabled: Switch, mode: Choice, timeout: Option<Word<Span>>, notification: Inert, storage: Inert }

    Policies {
        dir: Option<PathBuf>,
        system_dir: Option<PathBuf>,
        default: Choice,
        literal: Word<Flag>,
        signing: SigningKeys,
        symlink_escape: Choice,
        detect_project_root: Switch,
        reload_interval: Inert,
        db: Option<Spanned<Database>>,
    }
    SigningKeys { mode: Option<Spanned<Word<crate::signing::SigningMode>>>, trust_store: Option<PathBuf> }
    Database {
        unavoidability: Choice,
        log_statements: Inert,
        approval_statement_preview: Inert,
        approval_statement_preview_chars: Inert,
        escalate_unknown_functions: Inert,
        safe_function_allowlist: Inert,
    }
    Sessions {
        default_workspace: Option<PathBuf>,
        max_sessions: Option<Word<Count>>,
        real_paths: Word<Flag>,
        default_timeout: Option<Word<Span>>,
        idle_timeout: Option<Word<Span>>,
        default_idle_timeout: Option<Word<Span>>,
        cleanup_interval: Inert,
        base_dir: Inert,
        metadata_retention: Inert,
    }

    SandboxKeys {
        mode: Word<ModeChoice>,
        minimum_security_mode: Option<Spanned<Word<Mode>>>,
        allow_degraded: Option<Word<Flag>>,
        real_paths: Word<Flag>,
        env_inject: Option<Spanned<BTreeMap<String, String>>>,
        seccomp: Seccomp,
        fuse: FuseConfig,
        network: NetworkKeys,
        enabled: Switch,
        unix_sockets: Inert,
        ptrace: Inert,
        namespaces: Inert,
        limits: SandboxLimits,
        cgroups: CgroupsKeys,
        fanotify: Fanotify,
        mcp: Option<agentsh_policy::mcp::McpSection>,
    }
    SandboxLimits {
        max_memory_mb: Option<Word<Count>>,
        max_cpu_percent: Option<Word<Count>>,
        max_processes: Option<Word<Count>>,
        max_output_mb: Option<Word<Count>>,
        max_disk_io_mbps: Inert,
        max_network_mbps: Inert,
    }
    Fanotify { enabled: Option<Word<Flag>> }
    CgroupsKeys { enabled: Option<Word<Flag>>, base_path: Inert }
    NetworkKeys {
        enabled: Switch,
        tls_inspection: Option<Spanned<TlsInspection>>,
        rate_limits: Option<Spanned<RateLimits>>,
        ebpf: Option<Spanned<Ebpf>>,
        transparent: Inert,
        intercept_mode: Inert,
        proxy_listen_addr: Inert,
        proxy_port: Inert,
        dns_port: Inert,
        proxy_port_range: Inert,
        dns_upstream: Inert,
        dns_cache_ttl: Inert,
        max_connections_per_session: Inert,
        connection_timeout: Inert,
    }
    TlsInspection { enabled: Switch, ca_cert: Inert, ca_key: Inert }
    RateLimits { enabled: Switch, global_rpm: Inert, global_burst: Inert, per_domain: Inert }
    Seccomp {
        syscalls: Syscalls,
        #[serde(deserialize_with = "present")]
        blocked_socket_families: Option<List<BlockedFamily>>,
        socket_rules: InertList,
        mitigation_sets: InertList,
        shellc: Shellc,
        profile: Choice,
        enabled: Switch,
        mode: Inert,
        execve: Inert,
        file_monitor: Inert,
        unix_socket: Inert,
        mitigation_dirs: Inert,
    }
    Shellc { opaque: Choice }
    Syscalls {
        default_action: Choice,
        block: Option<Words<Syscall>>,
        allow: Option<Spanned<Words<Syscall>>>,
        on_block: Word<BlockAction>,
    }
}

/// Its other keys tune a mechanism that is not used.
#[derive(Debug, Deserialize, JsonSchema)]
pub struct Ebpf {
    pub required: Switch,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BlockedFamily {
    pub family: Word<Family>,
    #[serde(default)]
    pub action: Word<BlockAction>,
}

/// The line of a switch that is written as `value`.
pub fn set_to(value: bool, switch: &Switch) -> Option<u64> {
    line(switch).filter(|_| switch.as_ref().is_some_and(|flag| flag.value.0.0 == value))
}
