//! These run the proxy on the test's own runtime, whose clock can be moved.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;

use agentsh_dlp::{DlpConfig, Outbound, Redactor, Scope, Secrets};
use agentsh_policy::Policy;
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::*;
use crate::session::NetSession;
use crate::{Decided, Egress, EgressConfig, FlowObserver, Scanner};

struct Nothing;

impl FlowObserver for Nothing {
    fn record(&self, _: Decided<'_>) {}
}

fn caller(alive: watch::Receiver<()>) -> Flow {
    let text = "{version: 1, name: test, network_rules: {cidrs: 127.0.0.1, decision: allow}}";
    let policy = Arc::new(Policy::imagined(text).unwrap());
    let egress = Egress::new(EgressConfig {
        feeds: Default::default(),
        registries: std::sync::Arc::new(agentsh_packages::registries::Registries::new("/nonexistent".into())),
        upstream: Default::default(),
        resolv_conf: "/nonexistent".into(),
        hosts_file: "/nonexistent".into(),
    });
    let secrets = Secrets::new(Redactor::new(&DlpConfig::default(), Scope::Outbound));
    let scanner = Scanner::new(Outbound::Redact, Arc::new(secrets));
    let session = NetSession::new(egress, Arc::new(move || Arc::clone(&policy)), Some(scanner), alive);
    Flow { session: Arc::new(session), observer: Arc::new(Nothing) }
}

async fn arrives(stream: &mut TcpStream, end: &str) {
    let mut seen = Vec::new();
    while !seen.ends_with(end.as_bytes()) {
        assert_ne!(stream.read_buf(&mut seen).await.unwrap(), 0, "it closed before {end:?}");
    }
}

/// Every timer that is due within a day goes off.
async fn a_day_passes() {
    tokio::time::pause();
    sleep(Duration::from_secs(24 * 3600)).await;
    tokio::time::resume();
}

#[tokio::test]
async fn a_stream_outlasts_any_silence() {
    let (_alive, watcher) = watch::channel(());
    let caller = caller(watcher);
    // Each is a message of the client's or the server's, in turn. HTTP is idle in the middle of a
    // request, before its reply, in the middle of that, and between requests.
    let http = [
        (true, "PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n1\n\r\n", "1\n\r\n"),
        (true, "0\r\n\r\n", "0\r\n\r\n"),
        (false, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n2\n\r\n", "2\n\r\n"),
        (false, "2\r\n3\n\r\n0\r\n\r\n", "3\n\r\n0\r\n\r\n"),
        (true, "GET /again HTTP/1.1\r\n\r\n", "\r\n\r\n"),
    ];
    let tunnel = [(true, "\0one", "one"), (false, "two", "two"), (true, "three", "three")];
    for messages in [&http[..], &tunnel] {
        let (proxy, site) = (TcpListener::bind("127.0.0.1:0").await, TcpListener::bind("127.0.0.1:0").await);
        let (proxy, site) = (proxy.unwrap(), site.unwrap());
        let mut client = TcpStream::connect(proxy.local_addr().unwrap()).await.unwrap();
        let (accepted, caller, peer) =
            (proxy.accept().await.unwrap().0, caller.clone(), site.local_addr().ok());
        tokio::spawn(async move { serve(&caller, accepted, peer).await });
        let mut server = None;
        for &(from_client, message, end) in messages {
            if from_client {
                client.write_all(message.as_bytes()).await.unwrap();
                if server.is_none() {
                    server = Some(site.accept().await.unwrap().0);
                }
                arrives(server.as_mut().unwrap(), end).await;
            } else {
                server.as_mut().unwrap().write_all(message.as_bytes()).await.unwrap();
                arrives(&mut client, end).await;
            }
            a_day_passes().await;
        }
    }
}
