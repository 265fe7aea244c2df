//! What the file rules say about secret files, for those who serve stand-ins and give grants.

use agentsh_base::path::{components, within};

use super::{FileRule, FileRules};
use crate::clients;
use crate::rule::Rule;
use crate::stand_in::Format;
use crate::tree::PathTree;

const SHARED_FOLDERS: [&[u8]; 4] = [b"/tmp", b"/var/tmp", b"/dev/shm", b"/proc"];
/// The entries of a home folder that hold toolchains although they are not hidden.
const PLAIN_TOOLCHAINS: [&[u8]; 7] =
    [b"bin", b"go", b"sdk", b"miniconda3", b"miniforge3", b"anaconda3", b"micromamba"];

/// What a policy's rules have to do with secret files.
#[derive(Debug, Default)]
pub(super) struct SecretFiles {
    home: Vec<u8>,
    /// What any rule with `stand_in` names.
    with_stand_in: PathTree<()>,
    grants_to_clients: bool,
}

impl SecretFiles {
    pub fn of(home: &[u8]) -> Self {
        Self { home: home.to_vec(), ..Self::default() }
    }

    pub fn note(&mut self, rule: &FileRule) {
        self.grants_to_clients |= rule.grantees.iter().flatten().any(|it| clients::GRANTS.contains(&it.0));
        for pattern in rule.patterns.iter().filter(|_| rule.stand_in.is_some()) {
            self.with_stand_in.insert(&pattern.0, ());
        }
    }
}

impl FileRules {
    /// False if no refusal of this path offers a stand-in. It is quicker than a verdict.
    pub fn may_have_stand_in(&self, path: &[u8]) -> bool {
        self.secret_files.with_stand_in.contains(path)
            || self.floor.as_ref().is_some_and(|floor| floor.may_have_stand_in(path))
    }

    /// Whether a file here could pass for an installed package client, so that it matters who made it.
    pub(super) fn may_pass_for_client(&self, path: &[u8]) -> bool {
        self.grants_to_clients() && clients::has_program_name(path) && self.is_for_programs(path)
    }

    /// The kind of stand-in that this refusal offers.
    pub fn stand_in(&self, verdict: &Rule) -> Option<Format> {
        let mut rules = self.rules.iter().chain(self.floor.iter().flat_map(|floor| &floor.rules));
        rules.find(|it| std::ptr::eq(&it.rule, verdict))?.stand_in
    }

    /// The files that a rule names one by one as holding a client's credentials.
    pub fn client_settings(&self) -> impl Iterator<Item = (Vec<u8>, Format)> {
        let rules =
            self.rules.iter().filter_map(|it| Some((it, it.stand_in.filter(|&it| it != Format::Dotenv)?)));
        rules.flat_map(|(rule, format)| {
            let named = rule.patterns.iter().map(|it| it.split()).filter(|(_, rest)| rest.is_empty());
            named.map(move |(path, _)| (path, format))
        })
    }

    /// Whether any rule is for a package client's process alone.
    pub fn grants_to_clients(&self) -> bool {
        self.secret_files.grants_to_clients
    }

    /// Whether programs are installed at this place, as they are not in a project, a cache or a temporary folder.
    pub fn is_for_programs(&self, path: &[u8]) -> bool {
        let home = &self.secret_files.home;
        let around =
            || self.workspaces.iter().filter(|it| within(path, it).is_some() && it.as_slice() != b"/");
        let in_workspace = around().next().is_some();
        match within(path, home).filter(|_| home != b"/").map(|rest| components(rest).next()) {
            Some(_) if around().any(|it| within(home, it).is_none()) => false,
            Some(Some(b".cache" | b".npm") | None) => false,
            Some(Some(name)) => name.starts_with(b".") || PLAIN_TOOLCHAINS.contains(&name),
            None => !in_workspace && !SHARED_FOLDERS.iter().any(|folder| within(path, folder).is_some()),
        }
    }
}
