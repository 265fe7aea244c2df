//! What a gateway would say to a connection, with no packet sent.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use agentsh_policy::Rule;
use agentsh_policy::network::{Host, Request};
use hickory_proto::op::Query;
use hickory_proto::rr::{Name, RecordType};
use parking_lot::Mutex;

use crate::dns::{self, resolver};
use crate::gateway::{Gateway, Route, Transport};
use crate::listeners::Flow;
use crate::observer::{Decided, FlowObserver, NetKind};
use crate::proxy::plan::{Carrying, Plan, Target};

/// One decision on the way out.
pub struct DryVerdict {
    pub kind: NetKind,
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
    pub rule: Rule,
    /// The socket broker takes it, by the address alone.
    pub by_broker: bool,
    /// Each request that follows is judged in its turn.
    pub inspects: bool,
}

#[derive(Default)]
struct Collector(Mutex<Vec<DryVerdict>>);

impl FlowObserver for Collector {
    fn record(&self, Decided { kind, address, port, rule, .. }: Decided<'_>) {
        self.0.lock().push(DryVerdict {
            kind,
            address,
            port,
            rule: rule.clone(),
            by_broker: false,
            inspects: false,
        });
    }
}

impl Gateway {
    /// The decisions that a client would meet which looks `host` up, connects to it, and names it.
    /// From now on the resolver gives `assumed` for whatever it would have asked a name server,
    /// so this is for a gateway, and an [`crate::Egress`], that serve no session.
    pub async fn dry_run(
        &self,
        (host, port): (&Host, u16),
        request: Option<&Request<'_>>,
        assumed: IpAddr,
    ) -> Vec<DryVerdict> {
        self.session.egress.resolver.assume(assumed);
        let collector = Arc::new(Collector::default());
        let caller = Flow { session: Arc::clone(&self.session), observer: collector.clone() };
        let address = match host {
            Host::Address(address) => Some(*address),
            Host::Name(name) => look_up(&caller, name, &collector).await,
        };
        let Some(address) = address else { return std::mem::take(&mut collector.0.lock()) };
        let peer = SocketAddr::new(address, port);
        let by_broker = self.route(peer, Transport::Tcp) == Route::Judged;
        let mut inspects = false;
        if by_broker {
            let policy = (self.session.rules)();
            let rule = policy.network.decide(peer);
            collector.record(Decided {
                kind: NetKind::Connect,
                name: None,
                address: Some(address),
                port: Some(port),
                rule,
            });
        } else {
            let target = Target { host: host.clone(), port, dialled: Some(address) };
            let plan =
                Plan::make(&caller, &target, request.map_or(Carrying::Tunnel, Carrying::TunnelledRequest))
                    .await;
            match plan.ways.first() {
                Some(way) => plan.record(&caller, way),
                None => drop(plan.fail(&caller)),
            }
            inspects = plan.inspect && request.is_none();
        }
        let decisions = std::mem::take(&mut *collector.0.lock()).into_iter();
        decisions
            .map(|it| DryVerdict { by_broker: by_broker && it.kind == NetKind::Connect, inspects, ..it })
            .collect()
    }
}

async fn look_up(caller: &Flow, name: &str, collector: &Collector) -> Option<IpAddr> {
    for kind in [RecordType::A, RecordType::AAAA] {
        collector.0.lock().clear();
        let question = Query::query(Name::from_ascii(format!("{name}.")).ok()?, kind);
        let mut reply = dns::answer(caller, &question).await;
        reply.queries = vec![question];
        if let Some(&address) = resolver::addresses(&reply).first() {
            return Some(address);
        }
    }
    None
}
