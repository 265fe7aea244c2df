//! `http_services`: an upstream, the routes on it that a session may take, and a secret for them.

use std::str::FromStr;
use std::sync::Arc;

use super::requests::{Request, RequestFilter, Traffic};
use super::secrets::{self, Credential, SecretProvider, check_variable};
use super::selectors::{Authority, Host};
use super::{NetworkRules, written};
use crate::document::Written;
use crate::load::{Compiler, Layer};
use crate::rule::{Decision, Notice, Rule};
use crate::{LoadError, ValueError};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServiceUrl {
    pub secure: bool,
    pub host: Host,
    pub port: u16,
    /// Empty, or a path with no slash at its end.
    pub base: String,
}

crate::scalars!(ServiceUrl);

impl FromStr for ServiceUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = || {
            let (scheme, rest) = text.trim().split_once("://")?;
            let secure = scheme.eq_ignore_ascii_case("https");
            let (authority, base) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
            let Authority { host, port } = authority.parse().ok()?;
            let is_plain = base.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#".contains(&byte));
            (is_plain && (secure || scheme.eq_ignore_ascii_case("http"))).then(|| Self {
                secure,
                host,
                port: port.unwrap_or(if secure { 443 } else { 80 }),
                base: Request::normalize(base).trim_end_matches('/').to_owned(),
            })
        };
        // The text is left out, because it may hold a password.
        parts().ok_or("`upstream` must be of the form http[s]://host[:port][/path]")
    }
}

#[derive(Debug)]
pub struct Service {
    pub name: String,
    pub upstream: ServiceUrl,
    /// Holds its URL in the session.
    pub variable: String,
    pub allow_direct: bool,
    pub credential: Option<Credential>,
    /// Admits its hosts among the network rules.
    pub admission: Rule,
    aliases: Vec<Host>,
    /// Every path beneath the upstream's.
    scope: RequestFilter,
    routes: Vec<(RequestFilter, Rule)>,
    default: Rule,
    out_of_scope: Rule,
    direct: Rule,
}

impl Service {
    pub fn hosts(&self) -> impl Iterator<Item = &Host> {
        [&self.upstream.host].into_iter().chain(&self.aliases)
    }

    pub(super) fn lives_at(&self, host: &Host, port: u16) -> bool {
        port == self.upstream.port && self.hosts().any(|own| own == host)
    }

    /// Whether traffic to its host is meant for this service, which may share that host with others.
    pub(super) fn takes(&self, traffic: Traffic<'_>) -> bool {
        match traffic {
            Traffic::Request(Request { service: Some(name), .. }) => *name == self.name,
            _ => self.allow_direct && self.scope.covers(traffic, false),
        }
    }

    /// `None` if the traffic cannot be judged.
    pub(super) fn judge(&self, traffic: Traffic<'_>) -> Option<&Rule> {
        let is_at_own_url =
            matches!(traffic, Traffic::Request(Request { service: Some(name), .. }) if *name == self.name);
        Some(match traffic {
            _ if !is_at_own_url && !self.allow_direct => &self.direct,
            Traffic::Opaque => return None,
            Traffic::Unread => &self.admission,
            Traffic::Request(_) if !self.scope.covers(traffic, false) => &self.out_of_scope,
            Traffic::Request(_) => self.routes_of(traffic).next().unwrap_or(&self.default),
        })
    }

    /// Every one of its rules that covers `traffic`, in order.
    pub fn routes_of(&self, traffic: Traffic<'_>) -> impl Iterator<Item = &Rule> {
        self.routes
            .iter()
            .filter(move |(filter, rule)| filter.covers(traffic, rule.refuses()))
            .map(|(_, rule)| rule)
    }

    /// A policy that extends this one, or runs beneath it, must not be able to steer its secret.
    pub(super) fn check_against(&self, network: &NetworkRules) -> Result<(), LoadError> {
        let redirect = |host: &Host| {
            let by_name = if let Host::Name(name) = host { network.dns_redirect(name) } else { None };
            let by_port = || network.connect_redirect(host, self.upstream.port).map(|it| &it.rule);
            by_name.map(|it| &it.rule).or_else(by_port)
        };
        self.hosts().find_map(redirect).map_or(Ok(()), |Rule { name, origin, .. }| {
            let cause = format!("rule {name}: the host of the service {} cannot be redirected", self.name);
            Err(LoadError::new(&origin.file, origin.line, cause))
        })
    }
}

/// The services of each layer. Of two with one name, the nearer layer's stands.
pub(super) fn compile(compiler: &mut Compiler<'_>) -> Result<Vec<Vec<Arc<Service>>>, LoadError> {
    let providers = secrets::providers(compiler)?;
    let mut layers: Vec<Vec<Arc<Service>>> = Vec::new();
    for layer in compiler.layers {
        let mut own: Vec<Arc<Service>> = Vec::new();
        for written in layer.document.http_services.iter().flat_map(|services| &services.0) {
            let (name, line) = (&written.name.value, written.name.line);
            let error = |cause| layer.error(line, format!("service {name}: {cause}"));
            let service = compile_service(compiler, &providers, layer, written).map_err(error)?;
            if layers.iter().flatten().any(|nearer| nearer.name == *name) {
                let text = format!("an earlier policy has a service named {name}, so this one is not used");
                compiler.notices.push(Notice::warning(format!("{}: {text}", layer.origin(line))));
                continue;
            }
            let mut operators =
                layers.iter().zip(compiler.layers).filter(|(_, it)| it.system).flat_map(|it| it.0);
            let shares_host = |other: &Arc<Service>| {
                service.hosts().any(|host| other.lives_at(host, service.upstream.port))
            };
            if !layer.system && operators.any(shares_host) {
                return Err(error("its host is that of a service in the system policy".into()));
            }
            if own.iter().any(|other| other.name == *name) {
                return Err(error("its name is taken".into()));
            }
            let taken = layers.iter().flatten().chain(&own).flat_map(|other| variables(other));
            let mut taken: Vec<&str> = taken.collect();
            for variable in variables(&service) {
                if taken.contains(&variable) {
                    return Err(error(ValueError::unusable(
                        "",
                        variable,
                        "is taken; choose another with `expose_as`",
                    )));
                }
                taken.push(variable);
            }
            own.push(Arc::new(service));
        }
        layers.push(own);
    }
    Ok(layers)
}

fn variables(service: &Service) -> impl Iterator<Item = &str> {
    service
        .credential
        .iter()
        .map(|credential| credential.variable.as_str())
        .chain([service.variable.as_str()])
}

fn plain(decision: Decision) -> Result<Decision, ValueError> {
    match decision {
        Decision::Allow | Decision::Deny | Decision::Audit | Decision::Approve => Ok(decision),
        _ => Err(ValueError::unsupported("", decision.as_str(), " for http_services")),
    }
}

fn compile_service(
    compiler: &mut Compiler<'_>,
    providers: &[SecretProvider<'_>],
    layer: &Layer,
    written: &written::HttpService,
) -> Result<Service, ValueError> {
    let (name, upstream) = (&written.name.value, written.upstream.0.clone());
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)) {
        return Err("a name is letters, digits, `-` and `_`".into());
    }
    let stem = name.to_ascii_uppercase().replace('-', "_");
    let variable = check_variable(written.expose_as.as_ref().unwrap_or(&format!("{stem}_API_URL")))?;
    let credential = secrets::credential(compiler, providers, (layer, written), &stem)?;
    let own = |decision, message: &str| Rule {
        origin: layer.origin(written.name.line),
        ..Rule::built_in(&format!("http-service:{name}"), decision, message)
    };

    let mut routes = Vec::new();
    for (index, route) in written.rules.iter().flat_map(|rules| &rules.0).enumerate() {
        let header = route.header();
        let rule = Rule {
            name: header.name.map_or_else(|| format!("{name}.rules[{index}]"), |name| name.value.clone()),
            origin: layer.origin(header.line()),
            approval: crate::Approval { timeout: header.timeout, answer: None },
            ..own(plain(header.decision.value.0)?, header.message.unwrap_or_default().trim())
        };
        if header.enabled {
            if rule.decision == Decision::Approve {
                compiler.notices.push(Notice::no_approver(&rule));
            }
            let filter = RequestFilter::compile(compiler, &rule, &route.methods, &route.paths);
            routes.push((filter.beneath(&upstream.base), rule));
        }
    }
    let usual =
        if credential.is_some() && written.rules.is_none() { Decision::Allow } else { Decision::Deny };
    let default = plain(written.default.map_or(usual, |word| word.0))?;
    let alias = |text: &String| {
        Host::parse(text).ok_or_else(|| ValueError::unusable("the alias ", text, "is not a host"))
    };
    Ok(Service {
        aliases: written.aliases.values().map(alias).collect::<Result<_, _>>()?,
        admission: own(Decision::Allow, ""),
        default: own(
            default,
            if default.refuses() { "No rule of the service allows this request." } else { "" },
        ),
        out_of_scope: own(Decision::Deny, "This path may lead outside the service."),
        direct: own(Decision::Deny, &format!("Reach this service at the URL in ${variable}.")),
        scope: RequestFilter::default().beneath(&upstream.base),
        allow_direct: written.allow_direct.0.0,
        name: name.clone(),
        upstream,
        variable,
        credential,
        routes,
    })
}
