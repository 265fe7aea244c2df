//! A policy file as it is written.

use std::collections::BTreeMap;

use crate::commands::{ArgsPattern, ArgsText, Nesting};
use crate::environment::NamePattern;
use crate::expectations::Expectation;
use crate::files::{Grantee, Ops, Whose};
use crate::network::written::{ConnectRedirect, DnsRedirect, HttpServices, NetworkRule, Providers};
use crate::packages::PackageRule;
use crate::rule::Decision;
use crate::signals::{SignalSet, TargetKind};
use crate::sockets::SocketOps;
use crate::yaml::{Count, Either, Flag, Ignored, List, Restriction, Span, Spanned, Word, Words};

/// A section of the format that this build cannot enforce. Only an empty one loads.
pub type Unenforced = Option<Spanned<List<Ignored>>>;

crate::yaml::mappings! {
    pub struct Document {
        pub version: Spanned<Word<Count>>,
        pub name: String,
        #[serde(rename = "description")]
        _description: Option<Ignored>,
        #[serde(rename = "metadata")]
        _metadata: Option<Ignored>,
        pub extends: Option<Spanned<Words<String>>>,
        pub guarded_by: Option<Spanned<Words<String>>>,
        pub defaults: Option<Spanned<Defaults>>,
        pub file_rules: List<FileRule>,
        pub command_rules: List<CommandRule>,
        pub network_rules: List<NetworkRule>,
        pub git_rules: List<crate::git::WrittenRule>,
        pub mcp_rules: List<crate::mcp::McpSection>,
        pub dns_redirects: List<DnsRedirect>,
        pub connect_redirects: List<ConnectRedirect>,
        pub providers: Providers,
        pub http_services: HttpServices,
        pub unix_socket_rules: List<SocketRule>,
        pub signal_rules: List<SignalRule>,
        pub env_policy: Option<Spanned<EnvSection>>,
        pub env_inject: Option<Spanned<BTreeMap<String, String>>>,
        pub env_rules: List<EnvRule>,
        pub resource_limits: Option<Spanned<LimitsSection>>,
        pub audit: Option<Spanned<AuditSection>>,
        pub sudo: Option<Word<Flag>>,
        pub package_rules: Option<Spanned<List<PackageRule>>>,
        pub tests: List<Expectation>,

        db_services: Unenforced,
        database_rules: Unenforced,
        database_connection_rules: Unenforced,
        /// They are about Windows, so on Linux there is nothing for them to refuse.
        #[serde(rename = "registry_rules")]
        _registry_rules: Option<Ignored>,
        process_contexts: Unenforced,
        process_identities: Unenforced,
        policies: Unenforced,
        transparent_commands: Unenforced,
    }

    pub struct Defaults {
        pub file: Option<Word<Decision>>,
        pub network: Option<Word<Decision>>,
        pub command: Option<Word<Decision>>,
    }

    #[derive(Clone)]
    pub struct Depths {
        pub min_depth: Option<Word<Count>>,
        pub max_depth: Option<Word<Count>>,
    }

    #[derive(Clone, Default)]
    pub struct RedirectCommand {
        pub command: String,
        pub args: Words<String>,
        pub keep_args: Word<Flag>,
        pub args_append: Words<String>,
        pub environment: BTreeMap<String, String>,
    }

    pub struct SignalTarget {
        #[serde(rename = "type")]
        pub kind: Word<TargetKind>,
        pub pattern: Option<Word<NamePattern>>,
        pub min: Option<Word<Count>>,
        pub max: Option<Word<Count>>,
    }

    pub struct EnvSection {
        pub allow: Restriction<Words<NamePattern>>,
        pub deny: Words<NamePattern>,
        pub except: Words<NamePattern>,
        pub max_bytes: Option<Word<Count>>,
        pub max_keys: Option<Word<Count>>,
        pub block_iteration: Word<Flag>,
    }

    pub struct EnvRule {
        pub name: Option<String>,
        pub commands: Spanned<Words<String>>,
        pub allow: Restriction<Words<NamePattern>>,
        pub deny: Restriction<Words<NamePattern>>,
    }

    pub struct LimitsSection {
        pub command_timeout: Option<Word<Span>>,
        pub session_timeout: Option<Word<Span>>,
        pub idle_timeout: Option<Word<Span>>,
        pub max_memory_mb: Option<Word<Count>>,
        memory_swap_max_mb: Option<Word<Count>>,
        pub cpu_quota_percent: Option<Word<Count>>,
        pub pids_max: Option<Word<Count>>,
        pub max_output_mb: Option<Word<Count>>,
        disk_read_bps_max: Option<Word<Count>>,
        disk_write_bps_max: Option<Word<Count>>,
        net_bandwidth_mbps: Option<Word<Count>>,
    }

    /// Checked for spelling, then reported as having no effect.
    #[expect(dead_code)]
    pub struct AuditSection {
        log_allowed: Option<Word<Flag>>,
        log_denied: Option<Word<Flag>>,
        log_approved: Option<Word<Flag>>,
        include_stdout: Option<Word<Flag>>,
        include_stderr: Option<Word<Flag>>,
        include_file_content: Option<Word<Flag>>,
        retention_days: Option<Word<Count>>,
    }
}

impl Document {
    /// The name and line of the first section that asks for something we do not do.
    pub fn unenforced(&self) -> Option<(&'static str, u64)> {
        let sections = [
            ("db_services", &self.db_services),
            ("database_rules", &self.database_rules),
            ("database_connection_rules", &self.database_connection_rules),
            ("process_contexts", &self.process_contexts),
            ("process_identities", &self.process_identities),
            ("policies", &self.policies),
            ("transparent_commands", &self.transparent_commands),
        ];
        sections.into_iter().find_map(|(name, section)| {
            let filled = section.as_ref().filter(|section| !section.value.0.is_empty())?;
            Some((name, filled.line))
        })
    }
}

/// The keys that every rule has.
pub struct Header<'a> {
    pub name: Option<&'a Spanned<String>>,
    pub decision: &'a Spanned<Word<Decision>>,
    pub message: Option<&'a str>,
    pub enabled: bool,
    pub timeout: Option<std::time::Duration>,
}

impl Header<'_> {
    pub fn line(&self) -> u64 {
        self.name.map_or(self.decision.line, |name| name.line)
    }

    /// A rule without a name is called after its place in its section.
    pub fn name_in(&self, title: &str, index: usize) -> String {
        self.name.map_or_else(|| format!("{title}[{index}]"), |name| name.value.clone())
    }
}

/// When a rule has its turn, after those of the system policies.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Ahead,
    /// In an SDK's policy: what comes before the grant of the workspace.
    Prepended,
    Guard,
    /// A refusal of an SDK's preset that gives way to ordinary work, which the guards' grants allow.
    Softened,
    WorkspaceGuard,
    #[default]
    Listed,
    /// It decides what no other rule matches.
    Default,
}

/// What translating an SDK's policy did to a rule.
#[derive(Debug, Clone, Default)]
pub struct Placement {
    /// Where it stood in its section.
    pub index: Option<usize>,
    pub stage: Stage,
    pub reason: Option<&'static str>,
    /// The keys that no longer say what the file does. A null stands for a key that is gone.
    pub changed: serde_json::Map<String, serde_json::Value>,
}

impl Placement {
    pub fn change(&mut self, key: &str, value: impl Into<serde_json::Value>) {
        self.changed.insert(key.to_owned(), value.into());
    }
}

pub trait Written {
    fn header(&self) -> Header<'_>;
    fn placement(&self) -> &Placement;
    fn placement_mut(&mut self) -> &mut Placement;
}

/// Declares a rule with the common keys. `serde(flatten)` would lose lines and unknown keys.
macro_rules! rule {
    ($name:ident $(: $derived:ident)? { $($fields:tt)* }) => {
        $crate::yaml::mappings! {
            $(#[derive($derived)])?
            pub struct $name {
                name: Option<Spanned<String>>,
                #[serde(rename = "description")]
                _description: Option<Ignored>,
                pub decision: Spanned<Word<Decision>>,
                message: Option<String>,
                enabled: Option<Word<Flag>>,
                /// How long `approve` waits.
                timeout: Option<Word<Span>>,
                #[serde(skip)]
                placement: $crate::document::Placement,
                $($fields)*
            }
        }

        impl Written for $name {
            fn header(&self) -> Header<'_> {
                Header {
                    name: self.name.as_ref(),
                    decision: &self.decision,
                    message: self.message.as_deref(),
                    enabled: self.enabled.is_none_or(|flag| flag.0.0),
                    timeout: self.timeout.map(|span| span.0.0).filter(|span| !span.is_zero()),
                }
            }

            fn placement(&self) -> &$crate::document::Placement {
                &self.placement
            }

            fn placement_mut(&mut self) -> &mut $crate::document::Placement {
                &mut self.placement
            }
        }
    };
}

pub(crate) use rule;

rule!(FileRule: Clone {
    #[serde_with(skip_apply)]
    pub paths: Words<String>,
    pub except: Words<String>,
    pub operations: Restriction<Words<Ops>>,
    pub programs: Restriction<Words<String>>,
    pub granted_to: Restriction<Words<Grantee>>,
    pub unless: Words<Whose>,
    pub only: Restriction<Words<Whose>>,
    pub stand_in: Option<Word<crate::stand_in::Format>>,
    pub changes: Option<Either<Word<crate::files::NamedChange>, crate::files::WrittenKeys>>,
    pub redirect_to: Option<String>,
    pub preserve_tree: Option<Word<Flag>>,
});

rule!(CommandRule: Clone {
    pub commands: Restriction<Words<String>>,
    pub except: Words<String>,
    pub args_patterns: Words<ArgsPattern>,
    pub args_match: Words<ArgsText>,
    pub context: Option<Either<Words<Nesting>, Depths>>,
    pub redirect_to: Option<Either<String, RedirectCommand>>,
    pub env_allow: Restriction<Words<NamePattern>>,
    pub env_deny: Restriction<Words<NamePattern>>,
    pub env_max_bytes: Option<Word<Count>>,
    pub env_max_keys: Option<Word<Count>>,
    pub env_block_iteration: Option<Word<Flag>>,
});

rule!(SocketRule {
    #[serde_with(skip_apply)]
    pub paths: Words<String>,
    pub operations: Restriction<Words<SocketOps>>,
});

rule!(SignalRule {
    pub signals: Restriction<Words<SignalSet>>,
    pub target: Option<SignalTarget>,
    pub redirect_to: Option<Word<SignalSet>>,
    /// What to do where signals cannot be intercepted. No session starts on such a host.
    #[serde(rename = "fallback")]
    _fallback: Option<Word<Decision>>,
});

impl RedirectCommand {
    /// The short form: a command and its arguments, split at blanks.
    pub fn from_line(line: &str) -> Self {
        let mut words = line.split_whitespace().map(str::to_owned);
        let command = words.next().unwrap_or_default();
        Self { command, args: List(words.map(Word).collect()), ..Self::default() }
    }
}

impl LimitsSection {
    /// The limits that are set and that this build does not apply.
    pub fn unapplied(&self) -> Vec<&'static str> {
        let count = |limit: Option<Word<Count>>| limit.is_some_and(|count| count.0.0 > 0);
        let limits = [
            ("memory_swap_max_mb", count(self.memory_swap_max_mb)),
            ("disk_read_bps_max", count(self.disk_read_bps_max)),
            ("disk_write_bps_max", count(self.disk_write_bps_max)),
            ("net_bandwidth_mbps", count(self.net_bandwidth_mbps)),
        ];
        limits.into_iter().filter_map(|(name, set)| set.then_some(name)).collect()
    }
}
