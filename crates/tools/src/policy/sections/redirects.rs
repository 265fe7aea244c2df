//! `dns_redirects`, `connect_redirects`, and the rules of one of the `http_services`.

use agentsh_base::text::lossy;
use agentsh_policy::network::{Authority, Host, Request, Service, Traffic};
use agentsh_policy::{Policy, Rule};

use super::Section;
use super::files::shared_paths;
use super::network::{methods, request_paths};
use crate::policy::examples::{self, Path};
use crate::policy::outline::YamlNode;

#[derive(PartialEq)]
pub enum Redirects {
    Dns,
    Connect,
}

impl Section for Redirects {
    type Shape = String;
    type Subject = (Host, u16);
    type Manner = ();

    fn title(&self) -> &'static str {
        if *self == Self::Dns { "dns_redirects" } else { "connect_redirects" }
    }

    fn entries<'n>(&self, rule: &'n YamlNode) -> Vec<(&'n YamlNode, Vec<String>)> {
        rule.words("match").map(|(node, text)| (node, vec![text.to_owned()])).collect()
    }

    fn manners(&self, _: &YamlNode) -> Vec<()> {
        vec![()]
    }

    fn instances(&self, expression: &String) -> Vec<(Host, u16)> {
        let texts = examples::of_expression(expression).into_iter();
        let places = texts.filter_map(|text| lossy(&text).parse::<Authority>().ok());
        places.flat_map(|it| [443, 8080].map(|usual| (it.host.clone(), it.port.unwrap_or(usual)))).collect()
    }

    fn shared(&self, _: &String, _: &String) -> Vec<(Host, u16)> {
        Vec::new()
    }

    fn matching<'p>(&self, policy: &'p Policy, (host, port): &(Host, u16), (): &()) -> Vec<&'p Rule> {
        match self {
            Self::Dns => policy.network.dns_redirects_of(&host.to_string()).map(|it| &it.rule).collect(),
            Self::Connect => policy.network.connect_redirects_of(host, *port).map(|it| &it.rule).collect(),
        }
    }

    fn show(&self, (host, port): &(Host, u16), (): &()) -> String {
        format!("connect {host}:{port}")
    }
}

pub struct Routes<'a> {
    service: &'a Service,
    methods: Vec<String>,
}

impl<'a> Routes<'a> {
    pub fn new(service: &'a Service, written: &[&YamlNode]) -> Self {
        Self {
            service,
            methods: methods(&written.iter().flat_map(|it| it.items("rules")).collect::<Vec<_>>()),
        }
    }

    fn ask<T>(&self, path: &[u8], method: &str, ask: impl FnOnce(Traffic<'_>) -> T) -> T {
        let path = &format!("{}{}", self.service.upstream.base, lossy(path));
        ask(Traffic::Request(&Request { methods: vec![method], path, service: Some(&self.service.name) }))
    }
}

impl Section for Routes<'_> {
    type Shape = Path;
    type Subject = Vec<u8>;
    type Manner = String;

    fn title(&self) -> &'static str {
        "http_services"
    }

    fn rules<'n>(&self, root: &'n YamlNode) -> &'n [YamlNode] {
        let own = root.items(self.title()).iter().find(|it| it.word("name") == Some(&self.service.name));
        own.map_or(&[], |service| service.items("rules"))
    }

    fn entries<'n>(&self, rule: &'n YamlNode) -> Vec<(&'n YamlNode, Vec<Path>)> {
        super::entries_or(rule, ("paths", "*"), request_paths)
    }

    fn manners(&self, _: &YamlNode) -> Vec<String> {
        self.methods.clone()
    }

    fn instances(&self, shape: &Path) -> Vec<Vec<u8>> {
        examples::of_path(shape)
    }

    fn shared(&self, one: &Path, other: &Path) -> Vec<Vec<u8>> {
        shared_paths(one, other)
    }

    fn matching<'p>(&self, policy: &'p Policy, path: &Vec<u8>, method: &String) -> Vec<&'p Rule> {
        let own = policy.network.services().iter().find(|it| it.name == self.service.name);
        self.ask(path, method, |traffic| own.into_iter().flat_map(|it| it.routes_of(traffic)).collect())
    }

    fn decide<'p>(&self, policy: &'p Policy, path: &Vec<u8>, method: &String) -> Option<&'p Rule> {
        let upstream = &self.service.upstream;
        self.ask(path, method, |traffic| {
            Some(policy.network.judge_service(&upstream.host, upstream.port, traffic)?.1)
        })
    }

    fn show(&self, path: &Vec<u8>, method: &String) -> String {
        format!("request {method} ${}{}", self.service.variable, lossy(path))
    }
}
