//! Threat feeds, from files and from servers that the tests start on loopback.
#![cfg(test)]

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use agentsh_egress::feeds::{FeedFormat, FeedList, FeedStatus, Feeds, FeedsConfig};
use agentsh_policy::{Decision, LoadError, yaml};
use tempfile::TempDir;
use tokio::runtime::Handle;

const LOCAL: &str = "feeds: {name: local, file: list, format: domain-list, refresh_interval: 1s}";

fn parse(text: &str) -> Result<FeedsConfig, LoadError> {
    yaml::parse("config.yml", text.as_bytes())
}

fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    folder
}

async fn start(folder: &TempDir, config: &str) -> Arc<Feeds> {
    let mut config = parse(config).unwrap();
    config.anchor(folder.path());
    config.cache_dir = folder.path().join("cache");
    let feeds = Feeds::start(config, &Handle::current());
    feeds.loaded().await;
    feeds
}

async fn until(feeds: &Feeds, reached: impl Fn(&FeedStatus) -> bool) {
    let started = Instant::now();
    while !reached(&feeds.status()[0]) {
        assert!(started.elapsed() < Duration::from_secs(25), "{:?}", feeds.status());
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Gives one reply to each request and then closes. Returns a config for it, and the requests.
fn serve(interval: &str, replies: Vec<String>) -> (String, mpsc::Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/list?key=secret", listener.local_addr().unwrap());
    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for reply in replies {
            let (mut stream, _) = listener.accept().unwrap();
            let head =
                BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
            let _ = sender.send(head.collect::<Vec<_>>().join("\n").to_lowercase());
            stream.write_all(reply.as_bytes()).unwrap();
        }
    });
    (
        format!("sync_interval: {interval}\nfeeds: {{name: remote, url: '{url}', format: domain-list}}"),
        requests,
    )
}

fn ok(body: &str) -> String {
    format!("HTTP/1.1 200 OK\r\nETag: \"v1\"\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

#[tokio::test]
async fn an_entry_covers_its_subdomains_and_nothing_else() {
    let feeds = start(&folder(&[("list", b"bad.site.test\n")]), LOCAL).await;
    for name in ["bad.site.test", "a.b.bad.site.test", "BAD.Site.test."] {
        let rule = feeds.check(name).unwrap();
        assert_eq!((&*rule.name, rule.decision), ("threat-feed:local", Decision::Deny));
    }
    for name in ["site.test", "notbad.site.test", "bad.site.test.example", "", "."] {
        assert!(feeds.check(name).is_none(), "{name}");
    }
}

#[tokio::test]
async fn untidy_lists_load_and_junk_is_counted() {
    let tidy = "\u{feff}One.TEST.\r\n\r\n# note\r\nbücher.test # why\none.test\n192.0.2.7\n";
    let long = "x".repeat(200_000);
    let text =
        [tidy.as_bytes(), b"<html>\ntest\n\xff\xfe\na..b\ntwo words.test\n", long.as_bytes(), b"\nlast.test"];
    let feeds = start(&folder(&[("list", &text.concat())]), LOCAL).await;
    assert_eq!((feeds.status()[0].count, feeds.status()[0].skipped), (4, 6));
    for name in ["one.test", "xn--bcher-kva.test", "BÜCHER.test", "192.0.2.7", "last.test"] {
        assert!(feeds.check(name).is_some(), "{name}");
    }
    assert!(feeds.check("other.test").is_none());
}

#[tokio::test]
async fn a_list_is_the_same_whatever_its_line_ends_and_encoding() {
    let text = "# note\rone.test\rtwo.test # why\r\nbücher.test";
    let wide: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [text.as_bytes(), &wide] {
        let feeds = start(&folder(&[("list", saved)]), LOCAL).await;
        assert_eq!((feeds.status()[0].count, feeds.status()[0].skipped), (3, 0));
        assert!(feeds.check("two.test").is_some() && feeds.check("xn--bcher-kva.test").is_some());
    }
}

#[tokio::test]
async fn a_key_is_sent_where_the_feed_wants_it_and_a_missing_one_is_named() {
    let refusal = "HTTP/1.1 401 Unauthorized\r\nContent-Length: 0\r\n\r\n";
    // Cargo sets the first of these variables.
    for (keys, sent, cause) in [
        (
            "key_env: CARGO_PKG_NAME, key_parameter: auth-key",
            "?key=secret&auth-key=agentsh-egress ",
            "was not accepted",
        ),
        ("key_env: CARGO_PKG_NAME, key_header: Auth-Key", "\nauth-key: agentsh-egress", "was not accepted"),
        (
            "key_env: AGENTSH_TEST_UNSET, key_parameter: auth-key",
            "?key=secret ",
            "$AGENTSH_TEST_UNSET is not set",
        ),
    ] {
        let (config, requests) = serve("1h", vec![refusal.to_owned()]);
        let feeds = start(&folder(&[]), &config.replace("format:", &format!("{keys}, format:"))).await;
        until(&feeds, |feed| feed.last_error.is_some()).await;
        assert!(requests.recv().unwrap().contains(sent), "{keys}");
        assert!(feeds.status()[0].last_error.as_ref().unwrap().ends_with(cause));
        assert_eq!(feeds.status()[0].troubles(), ["failing", "empty"]);
    }
    assert!(parse(&LOCAL.replace("format:", "key_env: A, format:")).is_err());
}

#[tokio::test]
async fn the_first_download_can_be_waited_for_and_a_list_goes_stale() {
    let (config, _requests) = serve("1s", vec![ok("one.test\n")]);
    let folder = folder(&[]);
    let feeds = start(&folder, &config).await;
    feeds.fetched().await;
    assert!(feeds.check("one.test").is_some() && !feeds.is_fetching());
    until(&feeds, |feed| feed.troubles() == ["failing", "stale"]).await;
}

#[tokio::test]
async fn a_hosts_file_lists_every_name_but_the_machines_own() {
    let text =
        b"127.0.0.1 localhost localhost.localdomain\n::1 ip6-loopback\n0.0.0.0\ta.test b.test\nc.test\n";
    let feeds = start(&folder(&[("list", text)]), &LOCAL.replace("domain-list", "hostfile")).await;
    assert_eq!((feeds.status()[0].count, feeds.status()[0].skipped), (2, 1));
    assert!(feeds.check("b.test").is_some());
    assert!(feeds.check("localhost.localdomain").is_none());
}

#[tokio::test]
async fn the_allowlist_covers_subdomains_and_takes_wildcards() {
    let config = format!("allowlist: [Good.bad.test, '*.cdn.bad.test', 'eu-*.bücher.test']\n{LOCAL}");
    let feeds = start(&folder(&[("list", "bad.test\nbücher.test".as_bytes())]), &config).await;
    for name in ["good.bad.test", "a.good.bad.test", "a.cdn.bad.test", "a.eu-1.xn--bcher-kva.test"] {
        assert!(feeds.check(name).is_none(), "{name}");
    }
    for name in ["bad.test", "nogood.bad.test", "cdn.bad.test", "us-1.bücher.test"] {
        assert!(feeds.check(name).is_some(), "{name}");
    }
}

#[tokio::test]
async fn deny_outranks_audit() {
    let config = "action: audit\nfeeds:\n- {name: soft, file: soft, format: domain-list}\n\
                  - {name: hard, file: hard, format: domain-list, action: deny}";
    let feeds = start(&folder(&[("soft", b"a.test\nb.test"), ("hard", b"b.test")]), config).await;
    assert_eq!(feeds.check("a.test").unwrap().decision, Decision::Audit);
    assert_eq!(feeds.check("b.test").unwrap().decision, Decision::Deny);
}

#[tokio::test]
async fn a_file_is_followed_and_outlives_its_removal() {
    let folder = folder(&[("list", b"a.test")]);
    let feeds = start(&folder, LOCAL).await;
    fs::write(folder.path().join("list"), "b.test\nc.test").unwrap();
    until(&feeds, |status| status.count == 2).await;
    fs::remove_file(folder.path().join("list")).unwrap();
    until(&feeds, |status| status.last_error.is_some()).await;
    assert!(feeds.check("a.test").is_none() && feeds.check("b.test").is_some());
}

#[tokio::test]
async fn a_file_over_the_cap_is_refused() {
    for (size, loads) in [(100_000_000, true), (100_000_001, false)] {
        let folder = folder(&[("list", b"a.test\n")]);
        fs::File::options().write(true).open(folder.path().join("list")).unwrap().set_len(size).unwrap();
        assert_eq!(start(&folder, LOCAL).await.check("a.test").is_some(), loads);
    }
}

#[tokio::test]
async fn a_silent_server_delays_nothing() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let config =
        format!("feeds: {{name: a, url: 'http://{}', format: hostfile}}", listener.local_addr().unwrap());
    let started = Instant::now();
    assert!(start(&folder(&[]), &config).await.check("a.test").is_none());
    assert!(started.elapsed() < Duration::from_secs(10));
}

#[tokio::test]
async fn a_refresh_sends_the_etag_and_takes_a_new_list() {
    let unchanged = "HTTP/1.1 304 Not Modified\r\n\r\n".to_owned();
    let (config, requests) = serve("1s", vec![ok("a.test"), unchanged, ok("b.test\nc.test")]);
    let feeds = start(&folder(&[]), &config).await;
    until(&feeds, |status| status.count == 2).await;
    let sent: Vec<bool> = requests.try_iter().map(|head| head.contains("if-none-match: \"v1\"")).collect();
    assert_eq!(sent, [false, true, true]);
    assert!(feeds.check("a.test").is_none() && feeds.check("b.test").is_some());
}

#[tokio::test]
async fn a_failed_or_cut_fetch_keeps_the_last_good_list() {
    for reply in [
        "HTTP/1.1 500 Oops\r\nContent-Length: 6\r\n\r\nb.test".to_owned(),
        "HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nb.test\n".to_owned(),
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n7\r\nb.test\n\r\n".to_owned(),
        ok("<html>Please log in</html>"),
        ok(""),
    ] {
        let (config, _) = serve("1s", vec![ok("a.test"), reply.clone()]);
        let folder = folder(&[]);
        let feeds = start(&folder, &config).await;
        until(&feeds, |status| status.last_error.is_some()).await;
        assert!(!feeds.status()[0].last_error.as_ref().unwrap().contains("secret"));
        for feeds in [feeds, start(&folder, &config).await] {
            assert!(feeds.check("a.test").is_some() && feeds.check("b.test").is_none(), "{reply}");
        }
    }
}

#[tokio::test]
async fn the_cache_serves_a_restart_unless_it_is_damaged() {
    let (config, _) = serve("1h", vec![ok("a.test\nb.test\njunk")]);
    let folder = folder(&[]);
    let first = start(&folder, &config).await;
    until(&first, |status| status.count == 2).await;
    assert_eq!(start(&folder, &config).await.status(), first.status());

    let cache = fs::read_dir(folder.path().join("cache")).unwrap().next().unwrap().unwrap().path();
    let text = fs::read_to_string(&cache).unwrap();
    for damaged in [&text[..text.len() - 7], &text.replace("feed 1", "feed 2")] {
        fs::write(&cache, damaged).unwrap();
        assert_eq!(start(&folder, &config).await.status()[0].count, 0);
    }
}

#[test]
fn a_config_lists_its_files_unless_it_is_turned_off() {
    let mut config = parse(&format!("enabled: yes\n{LOCAL}")).unwrap();
    config.anchor("/etc/agentsh".as_ref());
    assert!(config.files().eq(["/etc/agentsh/list"]) && !config.is_empty());
    assert!(parse(&format!("enabled: no\n{LOCAL}")).unwrap().is_empty());
}

#[test]
fn a_mistake_in_the_config_names_its_line() {
    for (mistake, cause) in [
        ("alowlist: a.test", "did you mean `allowlist`"),
        ("action: allow", "unknown action"),
        ("sync_interval: 0s", "too short"),
        ("allowlist: [https://a.test]", "not a host name"),
        ("feeds: [{name: a, file: a, format: csv}]", "unknown format"),
        ("feeds: [{name: a, url: 'ftp://a.test', format: hostfile}]", "http or https"),
        ("feeds: [{name: a, format: hostfile}]", "either `url` or `file`"),
        ("feeds: [{name: a, file: a, format: hostfile}, {name: a, file: b, format: hostfile}]", "two feeds"),
    ] {
        let error = parse(&format!("enabled: true\n{mistake}\n")).unwrap_err();
        assert!(error.line == Some(2) && error.cause.contains(cause), "{error}");
    }
}

#[test]
fn a_list_and_its_lines_are_bounded() {
    let line = |size: usize| {
        let text = format!("a.test #{}\nb.test", "x".repeat(size - 9));
        let list = FeedList::read(text.as_bytes(), FeedFormat::DomainList).unwrap();
        (list.names.len(), list.skipped)
    };
    assert_eq!((line(65_536), line(65_537)), ((2, 0), (1, 1)));
    let zeros = |size| {
        FeedList::read(
            BufReader::new(fs::File::open("/dev/zero").unwrap().take(size)),
            FeedFormat::DomainList,
        )
    };
    assert!(zeros(100_000_000).is_ok());
    assert_eq!(zeros(u64::MAX).err().unwrap().to_string(), "it is larger than 100 MB");
}

#[test]
fn feeds_and_allowlist_entries_are_bounded() {
    let allowing = |size| parse(&format!("allowlist: '{}'", "?".repeat(size)));
    assert!(allowing(253).is_ok());
    for size in [254, 200_000] {
        assert!(allowing(size).unwrap_err().cause.ends_with("is longer than 253 bytes"));
    }
    let feeds = |count| {
        let entries: String =
            (0..count).map(|at| format!("- {{name: f{at}, file: a, format: hostfile}}\n")).collect();
        parse(&format!("feeds:\n{entries}"))
    };
    assert!(feeds(256).is_ok());
    assert_eq!(feeds(257).unwrap_err().cause, "there are more than 256 feeds");
}

#[test]
fn junk_between_the_names_of_a_list_hides_none_of_them() {
    let junk = ["a", ".", "*.", " ", "#", "\r", "\n", "ü", "\u{feff}", "xn--", "0.0.0.0 ", "::1%", "\0", "-"];
    for seed in 0..300 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (format, start) =
            [(FeedFormat::DomainList, ""), (FeedFormat::Hostfile, "0.0.0.0 ")][seed as usize % 2];
        let mut text = Vec::new();
        for at in 0..5 {
            (0..rng.usize(..12)).for_each(|_| text.extend(junk[rng.usize(..junk.len())].bytes()));
            text.extend(rng.bool().then(|| rng.u8(..)));
            text.extend(format!("\n{start}N{at}.test\n").bytes());
        }
        let list =
            FeedList::read(BufReader::with_capacity(rng.usize(1..20), text.as_slice()), format).unwrap();
        assert!((0..5).all(|at| list.names.covers(&format!("a.n{at}.test"))), "seed {seed}");
        assert!(!list.names.covers("other.test"), "seed {seed}");
    }
}
