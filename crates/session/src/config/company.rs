//! The company's config, in `/etc/agentsh`, as it binds what users start for themselves.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use agentsh_audit::export::Company;
use agentsh_policy::{LoadError, environment, yaml};
use serde_json::Value;

use super::{Config, Mode, ModeChoice};
use crate::{Error, places};

const SYSTEM_SOCKET: &str = "/run/agentsh/agentsh.sock";

/// One that is there but cannot be looked at counts, so that loading it fails.
fn company_file() -> Option<PathBuf> {
    let files = ["config.yaml", "config.yml"].map(|name| Path::new(places::SYSTEM_CONFIG_DIR).join(name));
    files.into_iter().find(|file| file.try_exists().unwrap_or(true))
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let id = |file: &Path| file.metadata().ok().map(|found| (found.dev(), found.ino()));
    id(a).is_some() && id(a) == id(b)
}

impl Config {
    /// The user's `own` config, if there is one, under the company's, if there is one.
    pub fn under_company(own: Option<&Path>) -> Result<Self, LoadError> {
        let Some(file) = company_file().filter(|file| own.is_none_or(|own| !is_same_file(own, file))) else {
            return Self::load(own);
        };
        let company = Self::load(Some(&file))?;
        let mut config = match own {
            Some(_) => Self::load(own)?,
            None => company.for_a_user(),
        };
        if own.is_some() {
            config.submit_to(&company);
        }
        let usual_store = Path::new(places::SYSTEM_DATA_DIR).join(places::EVENTS_FILE);
        let names_store = company.events != places::data_dir().join(places::EVENTS_FILE);
        let store = if names_store { company.events.clone() } else { usual_store };
        // The limits are kept in the store, and would bind the company's daemon too.
        if store == config.events {
            config.audit.retention = company.audit.retention;
        }
        let socket = company.socket.clone().unwrap_or_else(|| SYSTEM_SOCKET.into());
        config.audit.company = Some(Box::new(Company { settings: company.audit.clone(), store, socket }));
        config.company_file = Some(file);
        config.company_mode = company.has_rules_for_brokers().then_some(company.mode);
        Ok(config)
    }

    /// The company's `system_dir`, and then the user's.
    pub(crate) fn system_policy_dirs(&self) -> impl Iterator<Item = &PathBuf> {
        self.system_policy_dir.iter().chain(&self.added_policy_dir)
    }

    /// Nothing that it says is left out, but only root can write where the daemon does.
    fn for_a_user(&self) -> Self {
        // Its operator hears the notices from the daemon.
        let mut config = Self { notices: Vec::new(), ..self.clone() };
        if !rustix::process::geteuid().is_root() {
            config.events = places::data_dir().join(places::EVENTS_FILE);
            config.logging.output = None;
            config.feeds.cache_dir = config.events.with_file_name("feeds");
            config.packages = super::read::checker(self.package_section.clone(), &config.events);
        }
        config.audit = agentsh_audit::export::AuditSettings::new(config.events.clone());
        config.audit.retention = self.audit.retention;
        config
    }

    fn has_rules_for_brokers(&self) -> bool {
        self.system_policy_dir.is_some() || !self.feeds.is_empty()
    }

    /// Which keys the file has, each as a JSON pointer.
    fn keys(&self) -> impl Fn(&str) -> bool + use<> {
        let document = Self::expanded("", &self.text).and_then(|text| yaml::parse::<Value>("", &text));
        let document = document.unwrap_or_default();
        move |key| document.pointer(key).is_some()
    }

    /// Adds the company's rules to a user's own, and puts back whatever of them those would remove.
    fn submit_to(&mut self, company: &Self) {
        let (we_set, they_set) = (self.keys(), company.keys());
        let mut overruled = Vec::new();
        let mut is_theirs = |key: &'static str| {
            overruled.extend((they_set(key) && we_set(key)).then_some(key));
            they_set(key)
        };
        if is_theirs("/dlp") {
            self.dlp = company.dlp.clone();
        }
        if is_theirs("/package_checks") {
            self.packages = super::read::checker(company.package_section.clone(), &self.events);
        }
        if is_theirs("/policies/signing") {
            self.signing.clone_from(&company.signing);
        }
        if is_theirs("/approvals") {
            self.approvals = company.approvals;
        }
        if is_theirs("/sandbox/seccomp/syscalls") | is_theirs("/sandbox/seccomp/blocked_socket_families") {
            self.blocklist = company.blocklist.clone();
        }
        if !company.feeds.is_empty() {
            overruled.extend(we_set("/threat_feeds/allowlist").then_some("/threat_feeds/allowlist"));
            self.feeds.put_under(&company.feeds);
        }
        for key in overruled {
            let (key, own) = (key[1..].replace('/', "."), self.file.clone().unwrap_or_default());
            self.notices
                .push(format!("{}: `{key}` has no effect: the company's config decides it", own.display()));
        }

        if company.system_policy_dir.is_some() {
            self.added_policy_dir =
                self.system_policy_dir.take().filter(|own| Some(own) != company.system_policy_dir.as_ref());
            self.system_policy_dir.clone_from(&company.system_policy_dir);
        }
        if !we_set("/policies/default") {
            self.default_policy.clone_from(&company.default_policy);
        }
        if they_set("/policies/dir") {
            let own = std::mem::take(&mut self.policy_dirs).into_iter().filter(|_| we_set("/policies/dir"));
            self.policy_dirs = company.policy_dirs.iter().cloned().chain(own).collect();
        }
        self.mcp.splice(..0, company.mcp.iter().cloned());
        self.limits = self.limits.within(company.limits);
        self.minimum_mode = self.minimum_mode.max(company.minimum_mode);
        self.allow_degraded &= company.allow_degraded;
        company.env_inject.iter().for_each(|entry| environment::set(&mut self.env_inject, entry.clone()));
        if !we_set("/sandbox/mode") {
            self.mode = company.mode;
        }
    }

    /// Refuses a mode that the user has asked for, and in which the company's rules would not hold.
    pub(crate) fn check_company_mode(&self) -> Result<(), Error> {
        let Some((file, ModeChoice(theirs))) = self.company_file.as_ref().zip(self.company_mode) else {
            return Ok(());
        };
        match self.mode.0.filter(|&asked| asked < theirs.unwrap_or(Mode::Landlock).min(Mode::Landlock)) {
            Some(asked) => Err(Error::Refused(format!(
                "`{}` mode would not enforce the rules of {}",
                asked.name(),
                file.display()
            ))),
            None => Ok(()),
        }
    }
}
