//! What a session's resolver has told it, so that a later connection can be tied to a name.

use std::net::{IpAddr, Ipv4Addr};

use crate::recent::Recent;

const MAX_PER_KEY: usize = 32;
/// 198.18.0.0/15 is set aside for benchmarks, and is not routed.
const FIRST_PLACEHOLDER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const PLACEHOLDERS: u32 = (1 << 17) - 2;

#[derive(Default)]
pub struct DnsAnswers {
    names: Recent<IpAddr, Vec<String>>,
    addresses: Recent<String, Vec<IpAddr>>,
    placeholders: Recent<String, IpAddr>,
    placeholders_issued: u32,
}

fn put_first<T: PartialEq>(list: Option<Vec<T>>, item: T) -> Vec<T> {
    let mut list = list.unwrap_or_default();
    list.retain(|other| *other != item);
    list.truncate(MAX_PER_KEY - 1);
    list.insert(0, item);
    list
}

impl DnsAnswers {
    pub fn remember(&mut self, name: &str, address: IpAddr) {
        let name = name.to_owned();
        let addresses = put_first(self.addresses.remove(&name), address);
        self.addresses.insert(name.clone(), addresses);
        let names = put_first(self.names.remove(&address), name);
        self.names.insert(address, names);
    }

    pub fn names(&self, address: IpAddr) -> &[String] {
        self.names.get(&address).map_or(&[], Vec::as_slice)
    }

    pub fn addresses(&self, name: &str) -> &[IpAddr] {
        self.addresses.get(name).map_or(&[], Vec::as_slice)
    }

    /// An address that stands for a name which only the proxy can reach.
    pub fn placeholder(&mut self, name: &str) -> IpAddr {
        let address = self.placeholders.get(name).copied().unwrap_or_else(|| {
            let offset = self.placeholders_issued % PLACEHOLDERS;
            self.placeholders_issued = self.placeholders_issued.wrapping_add(1);
            Ipv4Addr::from_bits(FIRST_PLACEHOLDER.to_bits() + offset).into()
        });
        self.placeholders.insert(name.to_owned(), address);
        self.names.insert(address, vec![name.to_owned()]);
        address
    }

    pub fn is_placeholder(&self, address: IpAddr) -> bool {
        self.names(address).iter().any(|name| self.placeholders.get(name) == Some(&address))
    }
}
