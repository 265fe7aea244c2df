use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agentsh_audit::{Event, Verdict};
use serde_json::{Value, json};

use crate::{Host, PATIENCE, eventually};

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const SPAN: &str = "b7ad6b7169203331";

#[derive(Clone)]
struct Request {
    head: String,
    body: Vec<u8>,
}

impl Request {
    fn events(&self) -> Vec<Event> {
        serde_json::from_slice(&self.body).unwrap()
    }

    fn resource_logs(&self) -> Value {
        serde_json::from_slice::<Value>(&self.body).unwrap()["resourceLogs"][0].take()
    }

    fn records(&self) -> Vec<Value> {
        self.resource_logs()["scopeLogs"][0]["logRecords"].as_array().unwrap().clone()
    }
}

struct Receiver {
    url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Receiver {
    /// `answer` gets the request's number, and gives a status with any headers, and a body.
    fn new(answer: impl Fn(usize, &Request) -> (&'static str, &'static str) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<Request>>>::default();
        let seen = Arc::clone(&requests);
        std::thread::spawn(move || {
            for (number, stream) in listener.incoming().enumerate() {
                let (mut reader, mut head) = (BufReader::new(stream.unwrap()), String::new());
                while reader.read_line(&mut head).unwrap() > 2 {}
                let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
                let mut body = vec![0; length.unwrap().parse().unwrap()];
                reader.read_exact(&mut body).unwrap();
                let request = Request { head, body };
                seen.lock().unwrap().push(request.clone());
                let (status, body) = answer(number, &request);
                let length = body.len();
                let reply = format!(
                    "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}"
                );
                let _ = reader.get_mut().write_all(reply.as_bytes());
            }
        });
        Self { url, requests }
    }

    fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    fn webhook(&self) -> Host {
        Host::new(&format!("watchtower: {}/in?token=HIDDEN", self.url))
    }

    fn collector(&self, more: &str) -> Host {
        Host::new(&format!("audit: {{otlp: {{endpoint: '{}', {more}}}}}", self.url))
    }
}

const OK: (&str, &str) = ("200 OK", "");
const JSON: &str = "protocol: http/json";

#[test]
fn the_webhook_gets_each_event_once_across_restarts_with_its_token() {
    let receiver = Receiver::new(|_, _| ("204 No Content", ""));
    let host = Host::new(&format!(
        "watchtower: {{url: '{}/in', token_file: key, headers: {{X-Fleet: a}}}}",
        receiver.url
    ));
    host.record(1200);
    let text = host.export().prometheus();
    assert!(text.contains("agentsh_audit_sink_sent_total{sink=\"watchtower\"} 1200\n"), "{text}");
    host.record(2);
    host.export();
    let requests = receiver.requests();
    assert_eq!(requests.iter().flat_map(Request::events).collect::<Vec<_>>(), host.stored());
    for part in ["POST /in ", "x-fleet: a\r", &format!("authorization: Bearer {}\r", host.read("key").trim())]
    {
        assert!(requests[0].head.contains(part), "{}", requests[0].head);
    }
}

#[test]
fn a_failing_webhook_catches_up_in_the_same_process_or_the_next() {
    let receiver = Receiver::new(|number, _| match number {
        0 => ("302 Found\r\nlocation: /elsewhere", ""),
        1 => ("400 Bad Request", ""),
        _ => OK,
    });
    let host = receiver.webhook();
    host.record(3);
    let exporter = host.start().unwrap();
    eventually(|| exporter.metrics()[0].lag == 0);
    assert_eq!((exporter.metrics()[0].failed, &exporter.metrics()[0].error), (2, &None));
    assert_eq!(receiver.requests()[2].events(), host.stored());
    let failures = host.stored_of("audit_sink_failed");
    assert_eq!(failures.len(), 1);
    assert_eq!(failures[0].fields["reason"], "cannot deliver to 127.0.0.1: HTTP 302 Found");

    let is_up = Arc::new(Mutex::new(false));
    let state = Arc::clone(&is_up);
    let receiver = Receiver::new(move |_, _| if *state.lock().unwrap() { OK } else { ("500 Error", "") });
    let host = receiver.webhook();
    host.record(3);
    assert_eq!(host.export().metrics()[0].lag, 4);
    *is_up.lock().unwrap() = true;
    assert_eq!(host.export().metrics()[0].lag, 0);
    assert_eq!(receiver.requests().last().unwrap().events(), host.stored());
}

#[test]
fn a_receiver_that_hangs_holds_up_neither_the_log_nor_another_sink_nor_the_stop() {
    let (release, released) = std::sync::mpsc::channel::<()>();
    let receiver = Receiver::new(move |_, _| {
        let _ = released.recv();
        OK
    });
    let host =
        Host::new(&format!("watchtower: {{url: '{}', timeout: 1h}}\naudit: {{output: log}}", receiver.url));
    let exporter = host.start().unwrap();
    host.record(1);
    eventually(|| receiver.requests().len() == 1);
    host.record(50);
    eventually(|| exporter.metrics()[0].lag == 0);
    assert_eq!((host.read("log").lines().count(), exporter.metrics()[1].lag), (51, 51));
    // A second process leaves the sink to the one that has it.
    host.export();
    exporter.stop(Duration::from_millis(10));
    assert_eq!(receiver.requests().len(), 1);
    drop(release);
    let next = host.start().unwrap();
    eventually(|| next.metrics()[1].lag == 0);
    assert_eq!(receiver.requests().iter().flat_map(Request::events).collect::<Vec<_>>(), host.stored());
}

#[test]
fn a_batch_that_is_too_large_is_split_and_only_an_event_that_is_too_large_is_dropped() {
    let taken = Arc::new(Mutex::new(Vec::new()));
    let for_server = Arc::clone(&taken);
    let receiver = Receiver::new(move |_, request| {
        if request.body.len() > 2000 {
            return ("413 Payload Too Large", "");
        }
        for_server.lock().unwrap().extend(request.events());
        OK
    });
    let host = receiver.webhook();
    host.record(9);
    host.record_all([Event::new("huge", "s").with("padding", "x".repeat(3000))]);
    host.record(2);
    assert_eq!(host.export().metrics()[0].dropped, 1);
    let rest: Vec<_> = host.stored().into_iter().filter(|event| event.kind != "huge".into()).collect();
    assert_eq!(*taken.lock().unwrap(), rest);
    assert_eq!(host.stored_of("audit_sink_gap")[0].fields["count"], 1);
}

fn traced(traceparent: &str) -> Event {
    Event::new("execve", "s").with("traceparent", traceparent)
}

#[test]
fn an_event_becomes_a_log_record_in_its_trace() {
    let receiver = Receiver::new(|_, _| ("200 OK", "{}"));
    let host = receiver.collector("protocol: http/json, resource: {service.name: mine}");
    let denial = Event {
        timestamp: "2030-01-01T00:00:00.000001Z".into(),
        path: "/bin/su".into(),
        pid: Some(7),
        argv: vec!["su".into()],
        policy: Some(Verdict { effective_decision: "deny".into(), rule: "no".into(), ..Verdict::default() }),
        ..traced(&format!("00-{TRACE}-{SPAN}-01"))
    };
    let invalid = [
        format!("00-{}-{SPAN}-01", "0".repeat(32)),
        format!("ff-{TRACE}-{SPAN}-01"),
        format!("00-{TRACE}-{SPAN}-01-more"),
        format!("00-{TRACE}-b7-01"),
    ];
    host.record_all([denial.clone()].into_iter().chain(invalid.iter().map(|text| traced(text))));
    host.export();
    let request = &receiver.requests()[0];
    assert!(request.head.starts_with("POST /v1/logs ") && request.head.contains("application/json"));
    let has = |owner: &Value, key: &str, value: Value| {
        assert!(
            owner["attributes"].as_array().unwrap().contains(&json!({"key": key, "value": value})),
            "{owner}"
        );
    };
    has(&request.resource_logs()["resource"], "service.name", json!({"stringValue": "mine"}));
    let records = request.records();
    let expected = json!({
        "traceId": TRACE, "spanId": SPAN, "flags": 1, "timeUnixNano": "1893456000000001000", "severityNumber": 13,
        "eventName": "agentsh.execve", "body": {"stringValue": "execve /bin/su: deny (rule=no)"},
    });
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&records[0][key], value));
    has(&records[0], "log.record.uid", json!({"stringValue": denial.id}));
    has(&records[0], "agentsh.pid", json!({"intValue": "7"}));
    has(&records[0], "agentsh.policy.rule", json!({"stringValue": "no"}));
    has(&records[0], "agentsh.argv", json!({"arrayValue": {"values": [{"stringValue": "su"}]}}));
    assert_eq!(records.len(), 5);
    assert!(records[1..].iter().all(|record| record["traceId"] == "" && record["severityNumber"] == 9));
}

#[test]
fn what_a_collector_refuses_is_recorded_and_not_sent_again() {
    for (protocol, answer, count) in [
        (JSON, ("200 OK", r#"{"partialSuccess":{"rejectedLogRecords":"2","errorMessage":"old"}}"#), 2),
        (JSON, ("400 Bad Request", r#"{"code":3,"message":"old"}"#), 3),
        ("", ("200 OK", "\x0a\x07\x08\x02\x12\x03old"), 2),
        ("", ("400 Bad Request", "\x08\x03\x12\x03old"), 3),
    ] {
        // It refuses the record of its refusal too, and that is the end of it.
        let receiver = Receiver::new(move |_, _| answer);
        let host = receiver.collector(protocol);
        host.record(3);
        let metrics = host.export().metrics().remove(0);
        assert_eq!((metrics.sent, metrics.dropped, metrics.lag), (3 - count, count + 1, 0));
        let gaps = host.stored_of("audit_sink_gap");
        assert_eq!((gaps.len(), receiver.requests().len(), &gaps[0].fields["count"]), (1, 2, &count.into()));
        assert!(gaps[0].fields["reason"].as_str().unwrap().ends_with("): old"));
    }
}

#[test]
fn a_busy_collector_is_tried_again() {
    let receiver = Receiver::new(|number, _| match number {
        0 => ("429 Too Many Requests\r\nretry-after: 1", ""),
        1 => ("502 Bad Gateway", ""),
        _ => ("200 OK", "\x0a\x06\x12\x04warn"),
    });
    let host = receiver.collector("");
    host.record_all([traced(&format!("00-{TRACE}-{SPAN}-01"))]);
    let exporter = host.start().unwrap();
    eventually(|| exporter.metrics()[0].lag == 0);
    exporter.stop(PATIENCE);
    assert_eq!((exporter.metrics()[0].dropped, receiver.requests().len()), (0, 3));
    let Request { head, body } = &receiver.requests()[2];
    // Field 10 of a log record, eight bytes long.
    let span = [0x52, 8, 0xb7, 0xad, 0x6b, 0x71, 0x69, 0x20, 0x33, 0x31];
    assert!(head.contains("application/x-protobuf") && body.windows(10).any(|bytes| bytes == span));
}

#[test]
fn a_pause_that_a_collector_asks_for_binds_the_next_process_and_loses_nothing() {
    for status in [
        "503 Unavailable\r\nretry-after: 3000",
        "429 Too Many Requests\r\nretry-after: Fri, 01 Jan 2100 00:00:00 GMT",
        "401 Unauthorized",
    ] {
        let receiver = Receiver::new(move |_, _| (status, ""));
        let host = receiver.collector("");
        host.record(2);
        host.export();
        let metrics = host.export().metrics().remove(0);
        assert_eq!((receiver.requests().len(), metrics.dropped, metrics.lag), (1, 0, 3), "{status}");
    }
}
