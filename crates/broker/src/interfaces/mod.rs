//! What the brokers need from the rest of the daemon. The `session` crate implements each of these traits.

pub(crate) mod api;
pub(crate) mod egress;
pub(crate) mod overlay;
pub(crate) mod record;
pub(crate) mod secrets;
pub(crate) mod vetting;
