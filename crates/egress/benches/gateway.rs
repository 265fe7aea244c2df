//! What the model gateway adds to the time from sending a 200 KB request to the reply's first event.
//! The goal is 2 ms. No two requests are alike, and the connections stay open, as an agent's do.
#![allow(clippy::unwrap_used)]

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/model/rig.rs"]
mod rig;

use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::json;
use tokio::net::TcpStream;

use self::rig::{Body, Client, Protocol, Rig, Setup, post};

const SIZE: usize = 200_000;
const ROUNDS: usize = 300;
const SOURCES: [&str; 4] = [
    include_str!("../src/proxy/plan.rs"),
    include_str!("../src/proxy/http.rs"),
    include_str!("../src/credentials.rs"),
    include_str!("../../../docs/reference/network.md"),
];

/// A history of tool calls that have read code and prose, and a token.
fn request(round: usize) -> Vec<u8> {
    let lines: Vec<&str> = SOURCES.iter().flat_map(|source| source.lines()).collect();
    let token = format!("GITHUB_TOKEN=ghp_{round:04}kQw3Rt7Yb2Nm5Vc9Lp4Hs6Df0Ga1JeU8");
    let outputs = std::iter::once(token).chain(lines.chunks(50).cycle().skip(round).map(|it| it.join("\n")));
    let (mut messages, mut size) = (Vec::new(), 0);
    for (number, output) in outputs.enumerate() {
        let id = format!("toolu_{round}_{number}");
        let call = json!({"type": "tool_use", "id": id, "name": "Read", "input": {"file_path": format!("src/{id}.rs")}});
        let result = json!({"type": "tool_result", "tool_use_id": id, "content": format!("{id}\n{output}")});
        for message in
            [json!({"role": "assistant", "content": [call]}), json!({"role": "user", "content": [result]})]
        {
            size += message.to_string().len();
            messages.push(message);
        }
        if size >= SIZE {
            break;
        }
    }
    json!({"model": "m", "stream": true, "messages": messages}).to_string().into_bytes()
}

async fn first_event(rig: &Rig, client: &mut Client, encoding: &str, body: &[u8]) -> Duration {
    rig.will_answer(Body::of([
        "event: message_start\ndata: {\"type\":\"message_start\",\"message\":{}}\n\n",
    ]));
    let (request, body) = (post("/v1/messages").header("content-encoding", encoding), Body::of([body]));
    let started = Instant::now();
    let mut reply = client.send(request, body).await;
    reply.frame().await.unwrap().unwrap();
    let time = started.elapsed();
    reply.collect().await.unwrap();
    rig.received();
    time
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let cases = [
        ("HTTP/1.1", Protocol::Tls, "identity"),
        ("HTTP/2", Protocol::Http2, "identity"),
        ("HTTP/1.1, zstd", Protocol::Tls, "zstd"),
    ];
    for (case, protocol, encoding) in cases {
        let rig = Rig::new(Setup { server: protocol, ..Setup::default() }).await;
        let direct = rig.client_on(TcpStream::connect(rig.address).await.unwrap(), protocol).await;
        let mut runners = [(direct, Vec::new()), (rig.client(protocol).await, Vec::new())];
        for round in 0..ROUNDS {
            let body = request(round);
            let body =
                if encoding == "zstd" { compress_to_vec(&body[..], CompressionLevel::Fastest) } else { body };
            for (client, times) in &mut runners {
                times.push(first_event(&rig, client, encoding, &body).await);
            }
        }
        assert!(rig.calls.lock().iter().filter(|call| call.masked > 0).count() == ROUNDS);
        let [direct, through] = runners.map(|(_, mut times)| {
            times.sort();
            times[ROUNDS / 2].as_secs_f64() * 1e3
        });
        println!(
            "model gateway, {case}: adds {:.2} ms to the first event ({direct:.2} ms without it)",
            through - direct
        );
    }
}
