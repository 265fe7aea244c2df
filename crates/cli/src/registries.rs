//! `agentsh registries`.

use agentsh_packages::registries::Registries;
use agentsh_policy::network::{ECOSYSTEMS, RegistryRecord};
use agentsh_session::places;
use anyhow::{Result, bail};

use crate::args::RegistriesArgs;

pub fn show(args: &RegistriesArgs) -> Result<()> {
    let file = places::registries_file(args.config.as_deref());
    let registries = Registries::new(file.clone());
    registries.check()?;
    file.parent().map_or(Ok(()), |folder| places::make_own_dir(folder, 0o755))?;
    let is_wanted =
        |name: &&str| args.ecosystems.is_empty() || args.ecosystems.iter().any(|listed| listed == name);
    let wanted: Vec<&str> = ECOSYSTEMS.into_iter().filter(is_wanted).collect();
    let ask = || {
        if args.refresh {
            wanted.iter().filter_map(|name| Some(registries.refresh(name).err()?.to_string())).collect()
        } else {
            registries.settle(&wanted)
        }
    };
    let problems = agentsh_supervisor::past_the_shim(ask)?;
    out!("# {}", file.display())?;
    for name in wanted {
        let hosts: Vec<String> = registries.recorded(name).iter().map(ToString::to_string).collect();
        out!("{name}: [{}]", hosts.join(", "))?;
    }
    if !problems.is_empty() {
        bail!("{}", problems.join("\nagentsh: "));
    }
    Ok(())
}
