//! Keeps web pages out. A browser's sockets are its user's, so any page could otherwise call as them.

use std::net::IpAddr;

use agentsh_session::Error;
use hyper::Request;
use hyper::header::{HOST, ORIGIN};
use hyper::http::uri::Authority;

use super::PeerOrigin;

fn is_loopback(authority: &str) -> bool {
    authority.parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback())
    })
}

pub fn check<B>(request: &Request<B>, origin: &PeerOrigin) -> Result<(), Error> {
    let header = |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or("?"));
    let host = request.uri().authority().map(Authority::as_str).or(header(HOST.as_str()));
    // A page whose name is made to resolve to us is of the same origin, but has neither our name nor a key.
    if matches!(origin, PeerOrigin::Tcp { keys: None, .. }) && !host.is_none_or(is_loopback) {
        return Err(Error::Refused(
            "without API keys, the Host must be localhost or a loopback address".to_owned(),
        ));
    }
    // We serve no page, but WebSocket libraries name the server itself as their origin.
    let is_ours = |page: &str| page.split_once("://").is_some_and(|(_, name)| Some(name) == host);
    if !header(ORIGIN.as_str()).is_none_or(is_ours)
        || !header("sec-fetch-site").is_none_or(|site| matches!(site, "none" | "same-origin"))
    {
        return Err(Error::Refused("requests from web pages are refused".to_owned()));
    }
    Ok(())
}
