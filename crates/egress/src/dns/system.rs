//! The machine's `resolv.conf` and hosts file, read again when they change.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use agentsh_base::stamp::FileStamp;
use agentsh_policy::network::{destination, normalize};
use parking_lot::Mutex;
use rustix::net::netdevice;

pub struct Watched<T> {
    path: PathBuf,
    parse: fn(&str) -> T,
    state: Mutex<(FileStamp, Arc<T>)>,
}

impl<T> Watched<T> {
    pub fn new(path: PathBuf, parse: fn(&str) -> T) -> Self {
        Self { path, parse, state: Mutex::new((FileStamp::default(), Arc::new(parse("")))) }
    }

    pub fn current(&self) -> Arc<T> {
        let stamp = FileStamp::of(&self.path);
        let mut state = self.state.lock();
        if state.0 != stamp {
            match fs::read(&self.path) {
                Ok(bytes) => *state = (stamp, Arc::new((self.parse)(&String::from_utf8_lossy(&bytes)))),
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    *state = (FileStamp::default(), Arc::new((self.parse)("")))
                }
                // A broker thread may lack the right to read it; the next caller tries again.
                Err(_) => {}
            }
        }
        Arc::clone(&state.1)
    }
}

fn lines(text: &str) -> impl Iterator<Item = (&str, impl Iterator<Item = &str>)> {
    text.lines().filter_map(|line| {
        let mut words = line.split(['#', ';']).next()?.split_whitespace();
        Some((words.next()?, words))
    })
}

#[derive(Default)]
pub struct Hosts {
    addresses: HashMap<String, Vec<IpAddr>>,
    names: HashMap<IpAddr, Vec<String>>,
}

impl Hosts {
    pub fn parse(text: &str) -> Self {
        let mut hosts = Self::default();
        for (address, names) in lines(text) {
            let Ok(address) = address.parse::<IpAddr>() else { continue };
            for name in names.filter_map(normalize) {
                hosts.addresses.entry(name.clone()).or_default().push(destination(address));
                // Blocklists put names on 0.0.0.0 by the thousand; none is a name for loopback.
                hosts.names.entry(address.to_canonical()).or_default().push(name);
            }
        }
        hosts.addresses.entry("localhost".to_owned()).or_insert_with(|| vec![Ipv4Addr::LOCALHOST.into()]);
        hosts
    }

    pub fn addresses(&self, name: &str) -> &[IpAddr] {
        // RFC 6761 gives these names to loopback, and browsers and dev servers count on it.
        let loopback = || self.addresses.get("localhost").filter(|_| name.ends_with(".localhost"));
        self.addresses.get(name).or_else(loopback).map_or(&[], Vec::as_slice)
    }

    pub fn names(&self, address: IpAddr) -> &[String] {
        self.names.get(&address).map_or(&[], Vec::as_slice)
    }
}

/// A link-local address has a zone after it, which is an interface's name or number.
fn nameserver(word: &str) -> Option<SocketAddr> {
    if let Some((address, zone)) = word.split_once('%') {
        let by_name = || netdevice::name_to_index(UnixDatagram::unbound().ok()?, zone).ok();
        return Some(
            SocketAddrV6::new(address.parse().ok()?, 53, 0, zone.parse().ok().or_else(by_name)?).into(),
        );
    }
    [word.to_owned(), format!("{word}:53"), format!("[{word}]:53")].iter().find_map(|form| form.parse().ok())
}

pub struct ResolvConf {
    pub nameservers: Vec<SocketAddr>,
    pub search: Vec<String>,
    /// A name with fewer dots than this is tried with each search domain first.
    pub ndots: usize,
    /// For one try at one nameserver.
    pub timeout: Duration,
}

impl ResolvConf {
    pub fn parse(text: &str) -> Self {
        // Clients wait five seconds by default, and a second nameserver has to fit within that.
        let mut conf =
            Self { nameservers: Vec::new(), search: Vec::new(), ndots: 1, timeout: Duration::from_secs(2) };
        for (key, mut values) in lines(text) {
            match key {
                "nameserver" => conf.nameservers.extend(values.next().and_then(nameserver)),
                "search" | "domain" => conf.search = values.filter_map(normalize).collect(),
                "options" => {
                    for (option, value) in values.filter_map(|it| it.split_once(':')) {
                        match (option, value.parse::<u8>()) {
                            ("timeout", Ok(seconds)) => {
                                conf.timeout = Duration::from_secs(seconds.clamp(1, 30).into())
                            }
                            ("ndots", Ok(dots)) => conf.ndots = dots.into(),
                            _ => {}
                        }
                    }
                }
                _ => {}
            }
        }
        if conf.nameservers.is_empty() {
            conf.nameservers.push((Ipv4Addr::LOCALHOST, 53).into());
        }
        conf
    }

    /// What a client asked for, if it made `name` by appending a search domain.
    pub fn unexpanded<'a>(&self, name: &'a str) -> Option<&'a str> {
        let stems =
            self.search.iter().filter_map(|domain| name.strip_suffix(domain.as_str())?.strip_suffix('.'));
        stems.min_by_key(|stem| stem.len())
    }
}
