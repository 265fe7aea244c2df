//! HTTP servers on loopback that are fast enough not to be what is measured.

use std::io::{
    BufRead, BufReader, Write, {self},
};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;

/// Serves `GET /N` with N bytes. Returns its port.
pub fn start() -> io::Result<u16> {
    static ZEROES: [u8; 1 << 20] = [0; 1 << 20];
    serve(|name, mut client| {
        let mut left: usize = name.parse().map_err(io::Error::other)?;
        begin(client, "application/octet-stream", left)?;
        while left > 0 {
            left -= client.write(&ZEROES[..left.min(ZEROES.len())])?;
        }
        Ok(())
    })
}

/// Serves the files of a folder, and a page of links to them. Returns its port.
pub fn share(folder: PathBuf) -> io::Result<u16> {
    let link = |file: std::fs::DirEntry| format!("<a href=\"{0}\">{0}</a>", file.file_name().display());
    let page = format!("<!DOCTYPE html>{}", folder.read_dir()?.flatten().map(link).collect::<String>());
    serve(move |name, mut client| {
        let (kind, body) = match name {
            "" => ("text/html", page.clone().into_bytes()),
            _ => ("application/octet-stream", std::fs::read(folder.join(name))?),
        };
        begin(client, kind, body.len()).and_then(|()| client.write_all(&body))
    })
}

/// Takes one connection at a time. `answer` gets the first name in the request's path.
fn serve(answer: impl Fn(&str, &TcpStream) -> io::Result<()> + Send + 'static) -> io::Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    let take = move |client: TcpStream| {
        client.set_nodelay(true)?;
        let head: Vec<String> = BufReader::new(&client)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let name = head.first().and_then(|line| line.split(['/', '?', ' ']).nth(2));
        answer(name.ok_or(io::ErrorKind::InvalidData)?, &client)
    };
    std::thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(take(client))));
    Ok(port)
}

fn begin(mut client: &TcpStream, kind: &str, length: usize) -> io::Result<()> {
    let fields = format!("Content-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close");
    client.write_all(format!("HTTP/1.1 200 OK\r\n{fields}\r\n\r\n").as_bytes())
}
