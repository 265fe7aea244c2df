//! The `package_checks` section.

use std::path::Path;
use std::sync::Arc;

use agentsh_packages::Checker;

use super::{Config, Fault};
use crate::places;

/// Does no I/O. Its cache lies beside the audit log at `events`.
pub fn checker(section: agentsh_packages::ChecksConfig, events: &Path) -> Arc<Checker> {
    let records = places::config_dirs().iter().map(|folder| folder.join("osv")).collect();
    let cache = events.with_file_name("package-cache");
    Arc::new(Checker::new(section, cache, records, agentsh_base::http::client))
}

impl Config {
    pub(super) fn apply_packages(
        &mut self,
        mut section: agentsh_packages::ChecksConfig,
        folder: &Path,
    ) -> Result<(), Fault> {
        for (line, key, why) in section.settle(folder)? {
            self.note_inert(line, &key, why);
        }
        self.package_section = section.clone();
        self.packages = checker(section, &self.events);
        Ok(())
    }
}
