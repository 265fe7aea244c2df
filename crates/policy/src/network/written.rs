//! The network sections as they are written.

use std::collections::BTreeMap;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::Deserialize;

use super::requests::{Method, PathGlob};
use super::secrets::{Placeholder, ProviderKind};
use super::services::ServiceUrl;
use super::{Authority, Cidr, DomainPattern, Expression, OnFailure, Ports, Registry, TlsMode, Visibility};
use crate::document::{Header, Written, rule};
use crate::rule::Decision;
use crate::yaml::{Flag, Ignored, List, Restriction, Span, Spanned, Word, Words};

pub type HttpServices = Option<List<HttpService>>;
pub type Providers = Option<BTreeMap<String, Spanned<ProviderSection>>>;

rule!(NetworkRule {
    pub domains: Restriction<Words<DomainPattern>>,
    pub registries: Restriction<Words<Registry>>,
    pub cidrs: Restriction<Words<Cidr>>,
    pub ports: Restriction<Words<Ports>>,
    pub redirect_to: Option<Word<Authority>>,
    pub inspect: Word<Flag>,
    pub methods: Restriction<Words<Method>>,
    pub paths: Restriction<Words<PathGlob>>,
    pub scan: Option<Word<Flag>>,
    pub granted_to: Option<Word<crate::files::Grantee>>,
});

rule!(ServiceRoute {
    pub methods: Restriction<Words<Method>>,
    pub paths: Restriction<Words<PathGlob>>,
});

crate::yaml::mappings! {
    pub struct HttpService {
        pub name: Spanned<String>,
        #[serde(rename = "description")]
        _description: Option<Ignored>,
        pub upstream: Word<ServiceUrl>,
        pub expose_as: Option<String>,
        pub aliases: Words<String>,
        pub allow_direct: Word<Flag>,
        pub default: Option<Word<Decision>>,
        pub rules: Restriction<List<ServiceRoute>>,
        pub secret: Option<SecretSection>,
        pub inject: Option<Inject>,
        pub scrub_response: Option<Word<Flag>>,
    }

    pub struct SecretSection {
        #[serde(rename = "ref")]
        pub reference: String,
        pub format: Option<Word<Placeholder>>,
        pub expose_as: Option<String>,
    }

    pub struct Inject {
        pub header: InjectedHeader,
    }

    pub struct InjectedHeader {
        pub name: String,
        pub template: String,
    }

    pub struct DnsRedirect {
        pub name: Option<String>,
        #[serde(rename = "match")]
        pub pattern: Spanned<Word<Expression>>,
        pub resolve_to: Word<IpAddr>,
        pub message: Option<String>,
        pub visibility: Option<Word<Visibility>>,
        /// A fixed answer cannot fail, so every choice holds.
        #[serde(rename = "on_failure")]
        _on_failure: Option<Word<OnFailure>>,
    }

    pub struct ConnectRedirect {
        pub name: Option<String>,
        #[serde(rename = "match")]
        pub pattern: Spanned<Word<Expression>>,
        pub redirect_to: Option<Word<Authority>>,
        pub redirect_to_unix: Option<Spanned<String>>,
        pub tls: Option<RedirectTls>,
        pub message: Option<String>,
        pub visibility: Option<Word<Visibility>>,
        pub on_failure: Option<Word<OnFailure>>,
    }

    pub struct RedirectTls {
        pub mode: Option<Word<TlsMode>>,
        pub sni: Option<Spanned<String>>,
    }
}

/// Unknown keys are collected, so that a provider of another type is refused for its type,
/// whichever key comes first.
#[derive(Debug, Deserialize, JsonSchema)]
pub struct ProviderSection {
    #[serde(rename = "type")]
    pub kind: Word<ProviderKind>,
    pub variable: Option<String>,
    pub path: Option<String>,
    pub command: Option<Words<String>>,
    #[serde(flatten)]
    pub unknown: BTreeMap<String, Ignored>,
}
