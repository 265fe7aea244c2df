//! A session's resolver. A look-up carries data out by itself, so a refused name goes no further.

pub mod answers;
pub mod resolver;
mod system;

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use agentsh_policy::network::{Host, NetworkRules, normalize};
use agentsh_policy::{Decision, Rule};
use hickory_proto::op::{Edns, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::rdata::PTR;
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::gateway::Transport;
use crate::listeners::Flow;
use crate::observer::{Decided, NetKind};
use crate::session::NetSession;

pub const MAX_DATAGRAM: usize = 4096;
/// The largest reply that crosses any path unfragmented.
const PAYLOAD: u16 = 1232;
/// Of the answers that we make up. It is short, since a reload can change them.
const TTL: u32 = 5;
const IDLE_TIME: Duration = Duration::from_secs(30);
/// How long DNS gets when the proxy can do without it. Behind a company proxy it often never answers.
pub const OPTIONAL_LOOKUP_TIME: Duration = Duration::from_secs(1);

async fn read_frame(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut frame).await?;
    Ok(frame)
}

async fn write_frame(stream: &mut TcpStream, frame: &[u8]) -> io::Result<()> {
    let length = u16::try_from(frame.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), frame].concat()).await
}

pub async fn serve_stream(caller: &Flow, mut stream: TcpStream) -> io::Result<()> {
    loop {
        let request = timeout(IDLE_TIME, read_frame(&mut stream)).await??;
        let reply = reply(caller, &request, Transport::Tcp).await.ok_or(io::ErrorKind::InvalidData)?;
        write_frame(&mut stream, &reply).await?;
    }
}

/// The reply to one message, or `None` if it is not a query.
pub async fn reply(caller: &Flow, request: &[u8], transport: Transport) -> Option<Vec<u8>> {
    let request =
        Message::from_vec(request).ok().filter(|it| it.metadata.message_type == MessageType::Query)?;
    let mut reply = match request.queries.as_slice() {
        [question] if request.metadata.op_code == OpCode::Query && question.query_class == DNSClass::IN => {
            answer(caller, question).await
        }
        [_] => bare(ResponseCode::NotImp),
        _ => bare(ResponseCode::FormErr),
    };
    reply.metadata.id = request.metadata.id;
    reply.metadata.op_code = request.metadata.op_code;
    reply.metadata.recursion_desired = request.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    reply.queries.clone_from(&request.queries);
    reply.edns = None;
    if request.edns.is_some() {
        reply.edns.insert(Edns::new()).set_max_payload(PAYLOAD);
    }
    let bytes = reply.to_vec().ok()?;
    if transport == Transport::Udp && bytes.len() > request.max_payload().into() {
        return reply.truncate().to_vec().ok();
    }
    Some(bytes)
}

fn bare(code: ResponseCode) -> Message {
    Message::error_msg(0, OpCode::Query, code)
}

/// A reply with those of `records` that `question` asks for.
fn made_up(question: &Query, records: impl IntoIterator<Item = RData>) -> Message {
    let mut reply = bare(ResponseCode::NoError);
    let wanted = records.into_iter().filter(|data| data.record_type() == question.query_type);
    reply.add_answers(wanted.map(|data| Record::from_rdata(question.name.clone(), TTL, data)));
    reply
}

/// The verdict of the feeds and the rules on a look-up, and whether it singles the name out.
async fn judge(session: &NetSession, network: &NetworkRules, name: &str) -> (Rule, bool) {
    let listed = session.listed(name).await;
    if let Some(listed) = listed.as_deref().filter(|rule| rule.refuses()) {
        return (listed.clone(), true);
    }
    let verdict = session.ask(|hosts| network.judge_lookup(name, hosts)).await;
    (listed.as_deref().map_or(verdict.rule, |listed| verdict.rule.and(listed)).clone(), verdict.by_name)
}

pub async fn answer(caller: &Flow, question: &Query) -> Message {
    let session = &*caller.session;
    let record = |kind, name: &str, address, rule: &Rule| {
        caller.observer.record(Decided { kind, name: Some(name), address, port: None, rule });
    };
    let written = question.name.to_ascii();
    let Some(asked) = normalize(&written) else {
        let rule = Rule::built_in("deny-malformed-name", Decision::Deny, "This is not a host name.");
        record(NetKind::Dns, &written, None, &rule);
        return bare(ResponseCode::NXDomain);
    };
    if let Some(reply) = reverse(session, question) {
        record(NetKind::Dns, &asked, None, &Rule::built_in("allow-known-address", Decision::Allow, ""));
        return reply;
    }

    let policy = caller.policy();
    let network = &policy.network;
    let (mut rule, by_name) = judge(session, network, &asked).await;
    let mut name = asked.as_str();
    let conf = session.egress.resolver.conf();
    let stem = conf.unexpanded(&asked);
    // Unless a rule is about the expanded name, it shares the fate of the name that was typed.
    if let Some(stem) = stem.filter(|_| !by_name)
        && let (stem_rule, true) = judge(session, network, stem).await
    {
        if rule.refuses() && !stem_rule.refuses() && stem.contains('.') {
            // This sends the client on to the name itself, and is no denial to report.
            record(NetKind::Dns, &asked, None, &stem_rule);
            return bare(ResponseCode::NXDomain);
        }
        if rule.refuses() != stem_rule.refuses() {
            (rule, name) = (stem_rule, stem);
        }
    }

    let hosts = session.egress.resolver.hosts();
    let listed = hosts.addresses(&asked);
    // Answering from the hosts file sends nothing out, and the connection is judged in its turn.
    if rule.refuses() && !by_name && !listed.is_empty() {
        rule = Rule::built_in("allow-hosts-file", Decision::Allow, "");
    }
    // The name goes nowhere until a person has let a connection to it through.
    if rule.refuses()
        && (rule.asks() || !by_name)
        && question.query_type.is_ip_addr()
        && caller.observer.has_approver()
        && session.ask(|hosts| network.may_ask_about(name, hosts)).await
    {
        if stem.is_some() {
            return bare(ResponseCode::NXDomain);
        }
        return made_up(question, [session.answers.lock().placeholder(name).into()]);
    }
    if rule.refuses() {
        // Where a client tries the search domains first, as in Kubernetes, those tries are its own doing.
        let is_tried_first = |stem: &&str| (1..conf.ndots).contains(&stem.matches('.').count());
        match stem.filter(|_| !by_name).filter(is_tried_first) {
            Some(typed) if !hosts.addresses(typed).is_empty() => {}
            typed => record(NetKind::Dns, typed.unwrap_or(name), None, &rule),
        }
        return bare(ResponseCode::NXDomain);
    }
    if let Some(redirect) = network.dns_redirect(name) {
        session.answers.lock().remember(name, redirect.address);
        record(NetKind::Dns, name, Some(redirect.address), &rule);
        record(NetKind::DnsRedirect, name, Some(redirect.address), &redirect.rule);
        return made_up(question, [redirect.address.into()]);
    }

    let host = Host::Name(name.to_owned());
    let reachable_unresolved = stem.is_none()
        && (rule.decision == Decision::Redirect
            || [80, 443].iter().any(|&port| network.connect_redirect(&host, port).is_some())
            || session.egress.upstream.proxy_for(&host, 443, false).is_some());
    let reply = if listed.is_empty() {
        forward(session, question, (&asked, name), reachable_unresolved).await
    } else {
        made_up(question, listed.iter().map(|&address| address.into()))
    };
    record(NetKind::Dns, name, reply.answers.iter().find_map(|it| it.data.ip_addr()), &rule);
    reply
}

/// Asks upstream for `asked`, and remembers its addresses under `name`.
async fn forward(
    session: &NetSession,
    question: &Query,
    (asked, name): (&str, &str),
    reachable_unresolved: bool,
) -> Message {
    let lookup = session.egress.resolver.forward(asked, question.query_type);
    let reply = if reachable_unresolved && question.query_type.is_ip_addr() {
        let reply = timeout(OPTIONAL_LOOKUP_TIME, lookup).await.ok().flatten();
        let Some(reply) = reply.filter(|it| it.metadata.response_code == ResponseCode::NoError) else {
            return made_up(question, [session.answers.lock().placeholder(name).into()]);
        };
        reply
    } else {
        lookup.await.unwrap_or_else(|| bare(ResponseCode::ServFail))
    };
    let mut answers = session.answers.lock();
    resolver::addresses(&reply).into_iter().rev().for_each(|address| answers.remember(name, address));
    reply
}

/// Programs such as `ssh` and `ping` look up the address that they were just given.
fn reverse(session: &NetSession, question: &Query) -> Option<Message> {
    let range = question.name.parse_arpa_name().ok().filter(|_| question.query_type == RecordType::PTR)?;
    let address: IpAddr = range.addr();
    let name = Name::from_ascii(format!("{}.", session.names_of(address).first()?)).ok()?;
    Some(made_up(question, [RData::PTR(PTR(name))]))
}
