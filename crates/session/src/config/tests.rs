//! Configs in the shapes that the SDKs write.

use std::time::Duration;

use super::*;

fn load(text: &str) -> Result<Config, String> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("config.yml");
    std::fs::write(&file, text).unwrap();
    Config::load(Some(&file)).map_err(|error| format!("{}: {}", error.line.unwrap(), error.cause))
}

/// The keys that the notices name.
fn named(config: &Config) -> Vec<&str> {
    config.notices.iter().filter_map(|notice| notice.split('`').nth(1)).collect()
}

#[test]
fn a_providers_config_takes_effect_and_names_the_rest() {
    let config = load(
        "
server:
  http: {addr: '127.0.0.1:18081', read_timeout: 20s, write_timeout: 1m, max_request_size: 2MB}
  grpc: {enabled: true, addr: 'localhost:9191'}
auth: {type: none}
development: {disable_auth: true}
workspace: /srv/work
policies: {system_dir: /etc/x/system, dir: /etc/x, default: mine, symlink_escape: evaluate}
health: {path: /alive, readiness_path: /set}
metrics: {enabled: true, path: /numbers}
sessions: {max_sessions: 7, default_timeout: 2h, idle_timeout: 10m, cleanup_interval: 5m}
audit: {enabled: true, sqlite_path: /srv/log.db}
watchtower: 'https://collector.example/events'
proxy: {mode: embedded, port: 0, providers: {one: 'https://models.example'}}
sandbox:
  enabled: true
  allow_degraded: false
  real_paths: true
  env_inject: {BASH_ENV: /nonexistent/start.sh}
  limits: {max_memory_mb: 512, max_network_mbps: 5}
  network: {enabled: true, intercept_mode: all}
  ptrace: {enabled: true, mask_tracer_pid: 'off', trace: {file: false}, on_attach_failure: fail_open}
  seccomp: {enabled: false, execve: true}
",
    )
    .unwrap();
    let addresses = config.api.addresses().unwrap();
    assert_eq!(addresses.iter().map(|it| it.at.port()).collect::<Vec<_>>(), [18081, 9191]);
    assert!(addresses.iter().all(|it| it.is_required));
    assert_eq!((config.api.max_request_bytes, config.api.read_timeout.as_secs()), (2_000_000, 20));
    assert_eq!(
        (config.api.health_path.as_str(), config.api.metrics_path.as_deref()),
        ("/alive", Some("/numbers"))
    );
    assert_eq!(
        config.limits.session_timeout.zip(config.limits.idle_timeout),
        Some((Duration::from_hours(2), Duration::from_mins(10)))
    );
    assert_eq!(
        (config.events.to_str(), config.real_paths, config.max_sessions),
        (Some("/srv/log.db"), true, 7)
    );
    assert_eq!(config.default_workspace.as_deref(), Some(Path::new("/srv/work")));
    assert_eq!(
        named(&config),
        [
            "server.http.write_timeout",
            "sessions.cleanup_interval",
            "proxy",
            "sandbox.limits.max_network_mbps",
            "sandbox.network.intercept_mode",
            "sandbox.ptrace",
            "sandbox.seccomp.enabled",
            "sandbox.seccomp.execve",
            "sandbox.env_inject.BASH_ENV",
        ]
    );
}

#[test]
fn a_missing_protection_is_an_error_and_its_harmless_twin_is_named() {
    for (shape, asking, harmless) in [
        (
            "package_checks: {enabled: true, providers: {socket: {enabled: @, api_key_env: KEY}}}",
            "true",
            "false",
        ),
        ("policies: {db: {unavoidability: @, safe_function_allowlist: [now]}}", "required", "'off'"),
        ("server: {tls: {enabled: @, cert_file: a.pem}}", "true", "false"),
        ("sandbox: {network: {tls_inspection: {enabled: @, ca_cert: a, ca_key: b}}}", "true", "false"),
        (
            "sandbox: {network: {rate_limits: {enabled: @, per_domain: [{domain: a.example, rpm: 1}]}}}",
            "true",
            "false",
        ),
        ("sandbox: {network: {ebpf: {enabled: true, required: @, map_lpm_entries: 9}}}", "true", "false"),
        ("sandbox: {seccomp: {profile: @}}", "/etc/filter.json", "default"),
        ("auth: {type: @, jwt: {issuer: a}}", "jwt", "none"),
        ("sandbox: {seccomp: {shellc: {opaque: @}}}", "deny", "enforce"),
        ("sandbox: {seccomp: {socket_rules: @, mode: audit}}", "[{name: a, family: AF_INET}]", "[]"),
        ("sandbox: {seccomp: {mitigation_sets: @, mitigation_dirs: [/a]}}", "[some]", "[]"),
        ("{policies: {symlink_escape: @}, logging: {rotation: {}}}", "deny", "evaluate"),
        (
            "{auth: {type: @}, approvals: {enabled: false, mode: totp}, logging: {rotation: {}}}",
            "oidc",
            "none",
        ),
        ("{approvals: {enabled: true, mode: @, timeout: 1m}, logging: {rotation: {}}}", "totp", "api"),
    ] {
        let error = load(&format!("\n{}", shape.replace('@', asking))).unwrap_err();
        assert!(error.starts_with("2: ") && error.ends_with("which this build lacks"), "{shape}: {error}");
        assert_eq!(load(&shape.replace('@', harmless)).unwrap().notices.len(), 1, "{shape}");
    }
}

#[test]
fn the_keys_of_upstreams_shipped_configs_load() {
    let config = load(
        "
server: {unix_socket: {permissions: '0660'}, tls: {enabled: false, ca_file: a, client_auth: none}}
policies: {detect_project_root: false, reload_interval: 5m}
mount_profiles: {one: {base_policy: a, mounts: [{path: /a, policy: b}]}}
llm_storage: {store_bodies: false}
resource_limits: {max_memory_mb: 1}
development: {pprof: {enabled: false}, debug: false, disable_policy: false}
audit: {include: {file_operations: true}}
sessions: {metadata_retention: 1h}
approvals: {notification: {}, storage: {}}
metrics: {include_session_metrics: true, include_command_metrics: true}
sandbox:
  namespaces: {mount: true}
  mcp: {enforce_policy: false, rate_limits: {enabled: false, default_rpm: 1}}
  fuse: {entry_timeout: 1s, attr_timeout: 1s, negative_timeout: 1s, max_readahead: 1, async_read: true, writeback_cache: true, event_batch_size: 1, event_batch_delay: 1s}
  network: {proxy_port_range: 1-2, dns_upstream: [], dns_cache_ttl: 1s, max_connections_per_session: 1, connection_timeout: 1s}
",
    )
    .unwrap();
    assert_eq!(
        (config.api.socket_mode, config.detects_project_root, config.notices.len()),
        (0o660, false, 28)
    );
    assert!(load("server: {unix_socket: {permissions: rw}}").unwrap_err().contains("not a mode"));
}

#[test]
fn mistakes_are_errors() {
    for (text, cause) in [
        ("sandbox: {network: {rate_limits: {enabeld: true}}}", "did you mean `enabled`"),
        ("server: {http: {addr: 'example.com:80'}}", "not an address"),
        ("server: {http: {max_request_size: lots}}", "not a size"),
        ("server: {http: {read_timeout: 0s}}", "in no time"),
        ("audit: {integrity: {key_source: aws_kms}}", "aws_kms"),
        ("health: {path: health}", "not a free path"),
        ("auth: {type: api_key}", "keys_file"),
        ("auth: {type: none, api_key: {keys_file: keys.yml}}", "keys are listed"),
    ] {
        let error = load(text).unwrap_err();
        assert!(error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn an_open_address_needs_keys() {
    let addresses =
        |more: &str| load(&format!("server: {{http: {{addr: ':80'}}}}\n{more}")).unwrap().api.addresses();
    let keys = "auth: {type: api_key, api_key: {keys_file: /keys.yml}}";
    assert!(addresses("").unwrap_err().to_string().contains("`0.0.0.0:80` can be reached from"));
    assert!(addresses(&format!("{keys}\ndevelopment: {{disable_auth: true}}")).is_err());
    assert_eq!(addresses(keys).unwrap().len(), 1);
    assert!(load(keys).unwrap().private_files().contains(&"/keys.yml".into()));
    assert_eq!(load("server: {http: {enabled: false}}").unwrap().api.addresses().unwrap(), []);
}

#[test]
fn grpc_on_every_address_keeps_to_loopback_until_there_are_keys() {
    let grpc =
        |addr: &str, more: &str| load(&format!("server: {{grpc: {{addr: '{addr}'}}}}\n{more}")).unwrap();
    let narrowed = grpc("0.0.0.0:50051", "");
    assert_eq!(narrowed.api.addresses().unwrap()[1].at.to_string(), "127.0.0.1:50051");
    assert!(narrowed.notices[0].ends_with("served only at 127.0.0.1:50051"));
    let open = grpc("0.0.0.0:50051", "auth: {api_key: {keys_file: /keys.yml}}");
    assert!(open.api.addresses().unwrap()[1].at.ip().is_unspecified() && open.notices.is_empty());
    assert!(grpc("192.0.2.1:50051", "").api.addresses().is_err());
}

#[test]
fn a_preset_spelled_with_an_underscore_stands_in_for_a_missing_file() {
    assert_eq!(load("policies: {dir: ., default: agent_default}").unwrap().default_policy, "agent-default");
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("agent_default.yml"), "").unwrap();
    let config = load(&format!("policies: {{dir: {:?}, default: agent_default}}", folder.path())).unwrap();
    assert_eq!((config.default_policy.as_str(), config.notices.len()), ("agent_default", 0));
}

#[test]
fn variables_expand_and_other_dollars_stay() {
    let lookup = |name: &str| match name {
        "A" => Some("1".to_owned()),
        "LINES" => Some("a\nb".to_owned()),
        _ => None,
    };
    let expanded = expand::expand(b"# $B\n$A ${A}x ${B:-2} $$A '^a$' $1 ${ [$B]", lookup).unwrap();
    assert_eq!(str::from_utf8(&expanded.text), Ok("# $B\n1 1x 2 $A '^a$' $1 ${ []"));
    assert_eq!(expanded.unset, [(2, "B".to_owned())]);
    assert!(expand::expand(b"a: $LINES", lookup).is_err());
}

fn filled(text: &str) -> Result<String, Fault> {
    let expanded = expand::expand(text.as_bytes(), |name| (name == "KIB").then(|| "x".repeat(1024)))?;
    Ok(String::from_utf8(expanded.text).unwrap())
}

#[test]
fn variables_cannot_grow_a_config_past_the_limit() {
    assert_eq!(filled(&"$KIB".repeat(4096)).unwrap().len(), 4 << 20);
    assert!(filled(&"$KIB".repeat(4097)).unwrap_err().1.ends_with("larger than 4 MiB"));
}

#[test]
fn a_config_past_the_limit_is_not_cut_to_fit() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let load = |padding: usize| {
        let text = format!("proxy: ${{UNSET_{}:-a}}\nsessions: {{max_sessions: 7}}\n", "X".repeat(padding));
        std::fs::write(&file, text).unwrap();
        Config::load(Some(file.path())).map(|config| config.max_sessions).map_err(|error| error.cause)
    };
    assert_eq!(load(1000), Ok(7));
    // The first line ends within the limit, and shrinks to a few bytes.
    assert_eq!(load((4 << 20) - 21).unwrap_err(), "the file is larger than 4 MiB");
}

#[test]
fn references_that_never_close_are_read_in_one_pass() {
    for text in ["${".repeat(100_000) + "}", "${a:-".repeat(100_000)] {
        assert!(filled(&text).unwrap() == text);
    }
    assert_eq!(filled("${a:-b} ${a:-${c} ${a:-").unwrap(), "b ${c ${a:-");
}

#[test]
fn a_damaged_config_loads_or_is_refused_at_a_line() {
    let noise = [
        "",
        "$",
        "${",
        "${A:-",
        "}",
        "{",
        "[",
        ": ",
        "\n",
        "- ",
        "&a ",
        "*a",
        "'",
        "é",
        "99999999999999999999",
    ];
    let sample = "server: {http: {addr: ':1', max_request_size: 2MB}}\nsessions:\n  idle_timeout: 10m\n\
                  dlp: {custom_patterns: [{name: a, regex: 'ab+c'}]}\nthreat_feeds: {allowlist: '*.a.test'}\n";
    let mut loaded = 0;
    for seed in 0..300 {
        let (rng, mut text) = (&mut fastrand::Rng::with_seed(seed), sample.as_bytes().to_vec());
        for _ in 0..rng.usize(1..3) {
            let at = rng.usize(..text.len());
            text.splice(at..=at, noise[rng.usize(..noise.len())].bytes());
        }
        match Config::check_syntax("c", &expand::expand(&text, |_| None).unwrap().text) {
            Ok(()) => loaded += 1,
            Err(error) => assert!(error.line.is_some() && !error.cause.is_empty(), "seed {seed}"),
        }
    }
    assert!((1..300).contains(&loaded));
}
