//! A gateway, driven as the socket broker drives it, against servers that the tests start on loopback.
#![allow(clippy::unwrap_used)]

mod dns;
mod proxy;
mod routes;
mod servers;

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use agentsh_egress::{Decided, Egress, EgressConfig, FlowObserver, Gateway, Transport, Upstream};
use agentsh_policy::Policy;
use hickory_proto::op::{Message, Query};
use hickory_proto::rr::{Name, RecordType};
use parking_lot::Mutex;
use rustix::net::{AddressFamily, SocketType};

const PATIENCE: Duration = Duration::from_secs(10);
/// Both names are on loopback by the hosts file, and only the first is allowed.
const GOOD_ONLY: &str = "network_rules:\n- {name: good, domains: good.test, decision: allow}\n\
                         - {name: bad, domains: bad.test, decision: deny}\n";

fn policy(body: &str) -> Arc<Policy> {
    Arc::new(Policy::imagined(&format!("version: 1\nname: test\n{body}")).unwrap())
}

#[derive(Default)]
struct Log(Mutex<Vec<String>>);

impl FlowObserver for Log {
    fn record(&self, it: Decided<'_>) {
        self.0.lock().push(format!("{:?} {} {}", it.kind, it.name.unwrap_or("-"), it.rule.name));
    }
}

struct World {
    egress: Arc<Egress>,
    gateway: Gateway,
    policy: Arc<Mutex<Arc<Policy>>>,
    log: Arc<Log>,
    /// The names that reached the nameserver.
    asked: servers::Seen,
    _folder: tempfile::TempDir,
}

impl World {
    fn new(rules: &str) -> Self {
        Self::behind(rules, Upstream::default())
    }

    fn behind(rules: &str, upstream: Upstream) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = |name: &str, text: &str| {
            std::fs::write(folder.path().join(name), text).unwrap();
            folder.path().join(name)
        };
        let (nameserver, asked) = servers::nameserver();
        let egress = Egress::new(EgressConfig {
            feeds: Default::default(),
            registries: Arc::new(agentsh_packages::registries::Registries::new(
                folder.path().join("registries.yml"),
            )),
            upstream,
            resolv_conf: file("resolv.conf", &format!("nameserver {nameserver}\nsearch corp.test\n")),
            hosts_file: file("hosts", "127.0.0.1 bad.test Good.Test # both\n"),
        });
        let policy = Arc::new(Mutex::new(policy(rules)));
        let current = Arc::clone(&policy);
        let gateway = egress.gateway(Arc::new(move || Arc::clone(&current.lock())), None);
        Self { egress, gateway, policy, log: Arc::default(), asked, _folder: folder }
    }

    /// A connection that is meant for `peer`, and goes to the gateway instead.
    fn connect(&self, peer: SocketAddr) -> TcpStream {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        rustix::net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
        let stream = TcpStream::from(socket);
        let port = stream.local_addr().unwrap().port();
        let listener = self.gateway.divert(port, peer, Transport::Tcp, false, self.log.clone()).unwrap();
        rustix::net::connect(&stream, &listener).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        stream
    }

    fn proxy(&self) -> TcpStream {
        self.connect(self.gateway.proxy_address().unwrap())
    }

    fn resolve(&self, name: &str) -> Message {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let (port, nameserver) = (socket.local_addr().unwrap().port(), ([127, 0, 0, 1], 53).into());
        let listener =
            self.gateway.divert(port, nameserver, Transport::Udp, false, self.log.clone()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.send_to(b"junk", listener).unwrap();
        socket.send_to(&question(name), listener).unwrap();
        let mut buffer = [0; 4096];
        let length = socket.recv(&mut buffer).unwrap();
        Message::from_vec(&buffer[..length]).unwrap()
    }

    /// The decisions since the last call.
    fn decisions(&self) -> Vec<String> {
        std::mem::take(&mut self.log.0.lock())
    }
}

fn question(name: &str) -> Vec<u8> {
    let mut message = Message::query();
    message.add_query(Query::query(Name::from_ascii(name).unwrap(), RecordType::A));
    message.to_vec().unwrap()
}

/// Sends `bytes`, closes that direction, and returns what comes back before the end or a reset.
fn exchange(mut stream: TcpStream, bytes: &[u8]) -> Vec<u8> {
    let _ = stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write));
    let mut reply = Vec::new();
    let _ = stream.read_to_end(&mut reply);
    reply
}
