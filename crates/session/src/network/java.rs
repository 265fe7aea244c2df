//! Java's own form of a list of trusted certificates, JKS, which every JVM reads.

use agentsh_egress::tls::decode_certificates;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

const MAGIC: u32 = 0xfeed_feed;
const VERSION: u32 = 2;
const TRUSTED_CERTIFICATE: u32 = 2;
/// That of the JDK's `cacerts`. It only guards against damage, and a reader needs none.
const PASSWORD: &str = "changeit";
/// The format puts these words between the password and the content.
const SALT: &[u8] = b"Mighty Aphrodite";

fn put_text(store: &mut Vec<u8>, text: &str) {
    store.extend((text.len() as u16).to_be_bytes());
    store.extend(text.bytes());
}

pub fn trust_store(pem: &str) -> Vec<u8> {
    let certificates = decode_certificates(pem.as_bytes());
    let mut store = [MAGIC, VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (alias, certificate) in certificates.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        put_text(&mut store, &alias.to_string());
        // When it was added.
        store.extend(0_u64.to_be_bytes());
        put_text(&mut store, "X.509");
        store.extend((certificate.len() as u32).to_be_bytes());
        store.extend(certificate);
    }
    let password: Vec<u8> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let checksum = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password, SALT, &store].concat());
    store.extend(checksum.as_ref());
    store
}
