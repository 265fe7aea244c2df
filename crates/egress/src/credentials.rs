//! A secret that the proxy holds for a service, and the placeholder that the session has instead.
//! Nothing here can be printed.

use std::ops::Range;
use std::sync::Arc;

use agentsh_policy::network::{Injection, Service, ServiceUrl};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HeaderName, HeaderValue};
use memchr::memmem::{self, Finder};

/// A shorter one would be masked wherever it turned up by chance, which also gives it away.
const MIN_SECRET: usize = 8;
const MAX_SECRET: usize = 16 << 10;

#[derive(Debug, thiserror::Error)]
pub enum UnfitSecret {
    #[error("it is not {MIN_SECRET} to {MAX_SECRET} bytes long")]
    Length,
    #[error("it has more than one line, or a control character")]
    Control,
}

pub struct HeldSecret {
    service: String,
    upstream: ServiceUrl,
    secret: Vec<u8>,
    placeholder: String,
    pub(crate) masks: Arc<Masks>,
}

impl HeldSecret {
    pub fn new(service: &Service, secret: Vec<u8>, placeholder: String) -> Result<Self, UnfitSecret> {
        if !(MIN_SECRET..=MAX_SECRET).contains(&secret.len()) {
            return Err(UnfitSecret::Length);
        }
        if secret.iter().any(u8::is_ascii_control) {
            return Err(UnfitSecret::Control);
        }
        Ok(Self {
            service: service.name.clone(),
            upstream: service.upstream.clone(),
            masks: Arc::new(Masks::of(&secret)),
            secret,
            placeholder,
        })
    }

    /// A reload may have given its name to another upstream.
    pub fn is_for(&self, service: &Service) -> bool {
        self.service == service.name && self.upstream == service.upstream
    }

    pub fn placeholder(&self) -> &str {
        &self.placeholder
    }

    /// `text` with the placeholder wherever it has the secret.
    pub fn disguise(&self, text: &[u8]) -> Vec<u8> {
        replace(text, &self.secret, self.placeholder.as_bytes())
    }

    /// The secret goes in one header only. Anywhere else, such as in a body, the server might store
    /// it where the session or a stranger can read it.
    pub(crate) fn inject(
        &self,
        injection: &Injection,
        headers: &mut HeaderMap,
    ) -> Result<(), hyper::http::Error> {
        let reveal = |text: &[u8]| replace(text, self.placeholder.as_bytes(), &self.secret);
        let (name, value) = match (injection, headers.get(AUTHORIZATION).map(HeaderValue::as_bytes)) {
            (Injection::Header { name, before, after }, _) => {
                (HeaderName::try_from(name)?, [before.as_bytes(), &self.secret, after.as_bytes()].concat())
            }
            (Injection::Authorization, None) => return Ok(()),
            (Injection::Authorization, Some(own)) => {
                let basic =
                    own.split_at_checked(6).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"basic "));
                match basic.and_then(|(_, login)| STANDARD.decode(login).ok()) {
                    Some(login) => {
                        (AUTHORIZATION, format!("Basic {}", STANDARD.encode(reveal(&login))).into())
                    }
                    None => (AUTHORIZATION, reveal(own)),
                }
            }
        };
        headers.insert(name, HeaderValue::from_bytes(&value)?);
        Ok(())
    }
}

pub(crate) fn replace(text: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    let (mut replaced, mut done) = (Vec::new(), 0);
    for start in memmem::find_iter(text, old) {
        replaced.extend_from_slice(&text[done..start]);
        replaced.extend_from_slice(new);
        done = start + old.len();
    }
    replaced.extend_from_slice(&text[done..]);
    replaced
}

/// The forms in which a server may echo a secret.
pub(crate) struct Masks(Vec<Finder<'static>>);

impl Masks {
    pub fn of(secret: &[u8]) -> Self {
        let escaped = |escape: &dyn Fn(u8) -> Option<String>| -> Vec<u8> {
            secret.iter().flat_map(|&byte| escape(byte).map_or(vec![byte], String::into_bytes)).collect()
        };
        let is_reserved = |byte: u8| !byte.is_ascii_alphanumeric() && !b"-._~".contains(&byte);
        let mut forms = vec![
            secret.to_vec(),
            escaped(&|byte| Some(format!("{byte:02x}"))),
            escaped(&|byte| Some(format!("{byte:02X}"))),
            escaped(&|byte| is_reserved(byte).then(|| format!("%{byte:02X}"))),
            escaped(&|byte| is_reserved(byte).then(|| format!("%{byte:02x}"))),
            escaped(&|byte| (is_reserved(byte) && byte != b'/').then(|| format!("%{byte:02X}"))),
            escaped(&|byte| b"\"\\".contains(&byte).then(|| format!("\\{}", char::from(byte)))),
            escaped(&|byte| b"\"\\/".contains(&byte).then(|| format!("\\{}", char::from(byte)))),
        ];
        // Within longer base64 it can start at any of three offsets, and shares its first and last
        // characters with its neighbours.
        for (offset, engine) in
            (0..3).flat_map(|offset| [(offset, STANDARD_NO_PAD), (offset, URL_SAFE_NO_PAD)])
        {
            let encoded = engine.encode([&[0; 2][..offset], secret].concat()).into_bytes();
            forms.push(encoded[(offset * 8).div_ceil(6)..(offset + secret.len()) * 8 / 6].to_vec());
        }
        forms.sort();
        forms.dedup();
        Self(forms.iter().map(|form| Finder::new(form).into_owned()).collect())
    }

    /// Leaves out a secret that is too short to be one, as the keys to local model servers often are.
    pub fn of_all<'a>(secrets: impl Iterator<Item = &'a [u8]>) -> Self {
        Self(
            secrets
                .filter(|secret| secret.len() >= MIN_SECRET)
                .flat_map(|secret| Self::of(secret).0)
                .collect(),
        )
    }

    /// Every occurrence, overlapping ones too.
    pub fn find<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = Range<usize>> + 'a {
        self.0.iter().flat_map(move |form| {
            let from = move |start: usize| form.find(&text[start..]).map(|found| start + found);
            let starts = std::iter::successors(from(0), move |start| from(start + 1));
            starts.map(|start| start..start + form.needle().len())
        })
    }

    /// The length of the longest end of `text` that more text could make an occurrence.
    pub fn unfinished(&self, text: &[u8]) -> usize {
        let longest = |form: &[u8]| {
            (1..form.len().min(text.len() + 1)).rev().find(|&length| text.ends_with(&form[..length]))
        };
        self.0.iter().filter_map(|form| longest(form.needle())).max().unwrap_or(0)
    }
}
