//! The machine's `resolv.conf` and hosts file, read again when they change.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use agentsh_policy::network::{destination, normalize};
use parking_lot::Mutex;

/// Inode, size and change time; `None` for a file that is not there.
type Stamp = Option<(u64, u64, i64, i64)>;

pub struct Watched<T> {
    path: PathBuf,
    parse: fn(&str) -> T,
    state: Mutex<(Stamp, Arc<T>)>,
}

impl<T> Watched<T> {
    pub fn new(path: PathBuf, parse: fn(&str) -> T) -> Self {
        Self { path, parse, state: Mutex::new((None, Arc::new(parse("")))) }
    }

    pub fn current(&self) -> Arc<T> {
        let stamp =
            fs::metadata(&self.path).ok().map(|it| (it.ino(), it.size(), it.ctime(), it.ctime_nsec()));
        let mut state = self.state.lock();
        if state.0 != stamp {
            match fs::read(&self.path) {
                Ok(bytes) => *state = (stamp, Arc::new((self.parse)(&String::from_utf8_lossy(&bytes)))),
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    *state = (None, Arc::new((self.parse)("")))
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
        self.addresses.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn names(&self, address: IpAddr) -> &[String] {
        self.names.get(&address).map_or(&[], Vec::as_slice)
    }
}

pub struct ResolvConf {
    pub nameservers: Vec<SocketAddr>,
    pub search: Vec<String>,
    /// For one try at one nameserver.
    pub timeout: Duration,
}

impl ResolvConf {
    pub fn parse(text: &str) -> Self {
        // Clients wait five seconds by default, and a second nameserver has to fit within that.
        let mut conf = Self { nameservers: Vec::new(), search: Vec::new(), timeout: Duration::from_secs(2) };
        for (key, mut values) in lines(text) {
            match key {
                "nameserver" => conf.nameservers.extend(values.next().and_then(|word| {
                    let forms = [word.to_owned(), format!("{word}:53"), format!("[{word}]:53")];
                    forms.iter().find_map(|form| form.parse::<SocketAddr>().ok())
                })),
                "search" | "domain" => conf.search = values.filter_map(normalize).collect(),
                "options" => {
                    if let Some(seconds) =
                        values.find_map(|it| it.strip_prefix("timeout:")?.parse::<u64>().ok())
                    {
                        conf.timeout = Duration::from_secs(seconds.clamp(1, 30));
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
