//! An HTTP server on loopback that is fast enough not to be what is measured.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

/// Serves `GET /N` with N bytes, one connection at a time. Returns its port.
pub fn start() -> io::Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    std::thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(answer(&client))));
    Ok(port)
}

fn answer(mut client: &TcpStream) -> io::Result<()> {
    static ZEROES: [u8; 1 << 20] = [0; 1 << 20];
    client.set_nodelay(true)?;
    let head: Vec<String> =
        BufReader::new(client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let asked = head.first().and_then(|line| line.split(['/', '?', ' ']).nth(2)?.parse().ok());
    let mut left: usize = asked.ok_or(io::ErrorKind::InvalidData)?;
    client.write_all(
        format!("HTTP/1.1 200 OK\r\nContent-Length: {left}\r\nConnection: close\r\n\r\n").as_bytes(),
    )?;
    while left > 0 {
        left -= client.write(&ZEROES[..left.min(ZEROES.len())])?;
    }
    Ok(())
}
