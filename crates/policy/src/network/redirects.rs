//! `dns_redirects` and `connect_redirects`: they steer what the network rules allow, and grant nothing.

use std::net::IpAddr;
use std::str::FromStr;

use regex_automata::meta::Regex;
use regex_automata::util::syntax;

use super::selectors::{Authority, Host, destination, normalize};
use crate::load::{Compiler, Layer};
use crate::rule::{Decision, Rule};
use crate::yaml::Word;
use crate::{LoadError, ValueError, expression, keywords};

#[derive(Debug, Clone)]
pub(crate) struct Expression(Regex);

crate::scalars!(Expression);

impl FromStr for Expression {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        // Host names are ASCII, in which `\w` and its kin compile to a thousandth of the size.
        expression::compile(text, syntax::Config::new().case_insensitive(true).unicode(false).utf8(false))
            .map(Self)
    }
}

/// How loudly a redirect is reported, as the decision that its rule carries.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Visibility(Decision);

keywords!(
    Visibility,
    "visibility",
    [("silent", Decision::Allow), ("audit_only", Decision::Audit), ("warn", Decision::Redirect)],
    Self
);

#[derive(Debug, Clone, Copy)]
pub(crate) struct OnFailure {
    retry_original: bool,
}

keywords!(
    OnFailure,
    "on_failure",
    [("fail_closed", false), ("fail_open", true), ("retry_original", true)],
    |retry_original| Self { retry_original }
);

#[derive(Debug, Clone, Copy)]
pub(crate) struct TlsMode {
    rewrites: bool,
}

keywords!(TlsMode, "TLS mode", [("passthrough", false), ("rewrite_sni", true)], |rewrites| Self { rewrites });

#[derive(Debug)]
pub struct DnsRedirect {
    pub rule: Rule,
    pub address: IpAddr,
    pub(super) pattern: Regex,
}

#[derive(Debug, Clone)]
pub enum RedirectTarget {
    Host(Authority),
    /// The absolute path of a unix socket.
    Socket(String),
}

#[derive(Debug)]
pub struct ConnectRedirect {
    pub rule: Rule,
    pub to: RedirectTarget,
    /// TLS is opened, and made anew towards `to` under this name.
    pub sni: Option<Host>,
    /// If `to` cannot be reached, the connection goes where it was meant to.
    pub retry_original: bool,
    pub(super) pattern: Regex,
}

fn rule(
    layer: &Layer,
    line: u64,
    name: String,
    message: Option<&str>,
    visibility: Option<Word<Visibility>>,
) -> Rule {
    let (decision, message) =
        (visibility.map_or(Decision::Audit, |word| word.0.0), message.unwrap_or_default());
    Rule { origin: layer.origin(line), ..Rule::built_in(&name, decision, message.trim()) }
}

pub(super) fn compile_dns(compiler: &Compiler<'_>) -> Vec<DnsRedirect> {
    let mut compiled = Vec::new();
    for layer in compiler.layers {
        for (index, written) in layer.document.dns_redirects.0.iter().enumerate() {
            let name = written.name.clone().unwrap_or_else(|| format!("dns_redirects[{index}]"));
            let line = written.pattern.line;
            compiled.push(DnsRedirect {
                rule: rule(layer, line, name, written.message.as_deref(), written.visibility),
                address: destination(written.resolve_to.0),
                pattern: written.pattern.value.0.0.clone(),
            });
        }
    }
    compiled
}

pub(super) fn compile_connect(compiler: &Compiler<'_>) -> Result<Vec<ConnectRedirect>, LoadError> {
    let mut compiled = Vec::new();
    for layer in compiler.layers {
        for (index, written) in layer.document.connect_redirects.0.iter().enumerate() {
            let name = written.name.clone().unwrap_or_else(|| format!("connect_redirects[{index}]"));
            let line = written.pattern.line;
            let error = |line, cause: &str| layer.error(line, format!("rule {name}: {cause}"));
            let tls = written.tls.as_ref();
            let rewrites = tls.and_then(|tls| tls.mode).is_some_and(|mode| mode.0.rewrites);
            let sni = match (rewrites, tls.and_then(|tls| tls.sni.as_ref())) {
                (true, Some(sni)) => Some(Host::Name(
                    normalize(&sni.value).ok_or_else(|| error(sni.line, "`tls.sni` is not a host name"))?,
                )),
                (false, None) => None,
                _ => return Err(error(line, "`tls.sni` and `tls.mode: rewrite_sni` need each other")),
            };
            let to = match (&written.redirect_to, &written.redirect_to_unix) {
                (Some(to), None) => RedirectTarget::Host(to.0.clone()),
                (None, Some(path)) if path.value.starts_with('/') => {
                    RedirectTarget::Socket(path.value.clone())
                }
                (None, Some(path)) => {
                    return Err(error(path.line, "`redirect_to_unix` must be an absolute path"));
                }
                _ => return Err(error(line, "it needs either `redirect_to` or `redirect_to_unix`")),
            };
            compiled.push(ConnectRedirect {
                rule: rule(layer, line, name, written.message.as_deref(), written.visibility),
                to,
                sni,
                retry_original: written.on_failure.is_some_and(|word| word.0.retry_original),
                pattern: written.pattern.value.0.0.clone(),
            });
        }
    }
    Ok(compiled)
}
