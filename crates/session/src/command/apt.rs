//! apt downloads as a user of its own, and gives up if it cannot become that user. Under Docker's defaults
//! root in a session cannot, so there apt is told to stay root.

use std::fs;

use agentsh_base::path::bytes;
use agentsh_policy::environment::{self, Variables};

use crate::Error;
use crate::places::{self};
use crate::session::Session;

const SETTING: &str = "APT::Sandbox::User \"root\";\n";

pub fn equip(session: &Session, variables: &mut Variables) -> Result<(), Error> {
    let is_needed = session.policy.sudo && session.owner.uid == 0 && !agentsh_broker::root_can_change_user();
    if !is_needed || environment::get(variables, "APT_CONFIG").is_some() {
        return Ok(());
    }
    let folder = places::temporary_dir(0).join("apt");
    let file = folder.join("apt.conf");
    places::make_own_dir(&folder, 0o755)?;
    if !fs::read(&file).is_ok_and(|text| text == SETTING.as_bytes()) {
        fs::write(&file, SETTING).map_err(Error::io(format!("write {file:?}")))?;
    }
    environment::set(variables, [b"APT_CONFIG=", bytes(&file).as_slice()].concat());
    Ok(())
}
