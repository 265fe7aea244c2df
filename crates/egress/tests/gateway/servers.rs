use std::net::{IpAddr, TcpListener};
use std::thread;

use hickory_proto::op::ResponseCode;
use hickory_proto::rr::rdata::CNAME;
use hickory_proto::rr::{RData, Record};

use super::*;

pub type Seen = Arc<Mutex<Vec<String>>>;

fn serve(listener: TcpListener, handle: impl Fn(TcpStream) + Send + Clone + 'static) -> SocketAddr {
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let handle = handle.clone();
            thread::spawn(move || handle(stream));
        }
    });
    address
}

pub fn server(handle: impl Fn(TcpStream) + Send + Clone + 'static) -> SocketAddr {
    serve(TcpListener::bind("127.0.0.1:0").unwrap(), handle)
}

pub fn mirror(stream: TcpStream) {
    let _ = std::io::copy(&mut &stream, &mut &stream);
}

pub fn read_head(stream: &mut TcpStream) -> String {
    let (mut head, mut byte) = (String::new(), [0]);
    while !head.ends_with("\r\n\r\n") && stream.read(&mut byte).is_ok_and(|count| count == 1) {
        head.push(byte[0].into());
    }
    head
}

/// Answers each request with its own head. After an upgrade or a CONNECT it echoes.
pub fn web() -> (SocketAddr, Seen) {
    let seen = Seen::default();
    let heads = Arc::clone(&seen);
    let address = server(move |mut stream| {
        loop {
            let head = read_head(&mut stream);
            if head.is_empty() {
                return;
            }
            heads.lock().push(head.clone());
            let switch =
                if head.starts_with("CONNECT") { "200 OK" } else { "101 Switching\r\nUpgrade: echo" };
            if head.starts_with("CONNECT") || head.contains("Upgrade:") {
                stream.write_all(format!("HTTP/1.1 {switch}\r\n\r\n").as_bytes()).unwrap();
                return mirror(stream);
            }
            let reply =
                format!("HTTP/1.1 200 OK\r\nX-oDd: 1\r\nContent-Length: {}\r\n\r\n{head}", head.len());
            stream.write_all(reply.as_bytes()).unwrap();
        }
    });
    (address, seen)
}

/// Every name is an alias of one on 127.0.0.2, except that `missing.*` does not exist and `big.*`
/// has too many addresses for a datagram.
pub fn nameserver() -> (SocketAddr, Seen) {
    let (socket, listener) = std::iter::repeat_with(|| UdpSocket::bind("127.0.0.1:0").unwrap())
        .find_map(|socket| TcpListener::bind(socket.local_addr().unwrap()).ok().map(|it| (socket, it)))
        .unwrap();
    let seen = Seen::default();
    let names = Arc::clone(&seen);
    let answer = move |request: &[u8]| {
        let mut reply = Message::from_vec(request).unwrap().into_response();
        let Query { name, query_type, .. } = reply.queries[0].clone();
        names.lock().push(name.to_ascii());
        if name.to_ascii().starts_with("missing.") {
            reply.metadata.response_code = ResponseCode::NXDomain;
        } else if query_type == RecordType::A {
            let real = Name::from_ascii("cdn.test.").unwrap();
            let last = if name.to_ascii().starts_with("big.") { 101 } else { 2 };
            reply.add_answer(Record::from_rdata(name, 60, RData::CNAME(CNAME(real.clone()))));
            let record = |host| Record::from_rdata(real.clone(), 60, IpAddr::from([127, 0, 0, host]).into());
            reply.add_answers((2..=last).map(record));
        }
        reply
    };
    let answer_datagram = answer.clone();
    thread::spawn(move || {
        let mut buffer = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut buffer) {
            let reply = answer_datagram(&buffer[..length]);
            let reply = if reply.answers.len() > 20 { reply.truncate() } else { reply };
            socket.send_to(&reply.to_vec().unwrap(), client).unwrap();
        }
    });
    let address = serve(listener, move |mut stream| {
        let mut buffer = [0; 512];
        let length = stream.read(&mut buffer).unwrap();
        stream.write_all(&prefixed(&answer(&buffer[2..length]).to_vec().unwrap())).unwrap();
    });
    (address, seen)
}

/// An echo server where the nameserver's names lead.
pub fn resolved_mirror() -> SocketAddr {
    serve(TcpListener::bind("127.0.0.2:0").unwrap(), mirror)
}

/// `bytes` behind their length in two bytes.
pub fn prefixed(bytes: &[u8]) -> Vec<u8> {
    [&u16::try_from(bytes.len()).unwrap().to_be_bytes(), bytes].concat()
}
