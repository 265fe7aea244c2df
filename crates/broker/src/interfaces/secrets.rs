//! What the file broker needs of the daemon in order to serve secret files.

/// Neither call may block.
pub trait KnownSecrets: Send + Sync {
    /// Has this value masked from now on.
    fn learn(&self, name: &str, value: &str);
    /// Whether packages come from this host, so that a package client may have the login for it.
    fn is_package_host(&self, host: &str) -> bool;
}
