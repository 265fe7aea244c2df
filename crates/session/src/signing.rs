//! `policies.signing`: every file that goes into a policy is verified, as the bytes that are then parsed.

use std::path::{Path, PathBuf};

use agentsh_broker::Identity;
use agentsh_policy::{Notice, Policy, Source, keywords};
use agentsh_signing::{FileError, Rejection, TrustStore};

use crate::config::Config;
use crate::policies::as_user;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum SigningMode {
    #[default]
    Off,
    Warn,
    Enforce,
}

keywords!(SigningMode, "mode", [("off", Self::Off), ("warn", Self::Warn), ("enforce", Self::Enforce)]);

#[derive(Debug, Clone)]
pub struct Signing {
    pub is_enforced: bool,
    pub trust_store: PathBuf,
    /// What `warn` has to say of the profile of the agent that is run.
    pub profile_warning: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Unverified {
    #[error("policy signatures cannot be verified: {0}")]
    Store(#[from] FileError),
    #[error("the policy {0} is not verified: {1}")]
    Rejected(String, Rejection),
    #[error("the policy {0} is not verified: {1}")]
    Unread(String, std::io::Error),
    #[error(
        "the policy {0} is not verified: missing_signature: a preset must be the default, or be extended by a signed file"
    )]
    Preset(String),
}

impl From<Unverified> for crate::Error {
    fn from(fault: Unverified) -> Self {
        Self::Refused(fault.to_string())
    }
}

/// The trust store as it is now, so that a key which is taken out stops counting at the next load.
pub struct PolicyVerifier<'a> {
    config: &'a Config,
    store: TrustStore,
    /// Who named the policy's file, and must not borrow the daemon's rights through a link beside it.
    caller: Option<&'a Identity>,
}

impl<'a> PolicyVerifier<'a> {
    fn new(config: &'a Config, signing: &Signing, caller: Option<&'a Identity>) -> Result<Self, Unverified> {
        Ok(Self { config, store: TrustStore::load(&signing.trust_store)?, caller })
    }

    /// `None` unless signatures are enforced.
    pub fn enforcing(config: &'a Config, caller: Option<&'a Identity>) -> Result<Option<Self>, Unverified> {
        let Some(signing) = config.signing.as_ref().filter(|it| it.is_enforced) else { return Ok(None) };
        let verifier = Self::new(config, signing, caller)?;
        verifier.store.check_modes()?;
        Ok(Some(verifier))
    }

    /// What is built in is as trusted as the binary.
    pub fn verify(&self, source: &Source) -> Result<(), Unverified> {
        if source.built_in {
            return Ok(());
        }
        let file = Path::new(&source.label);
        let mut folders = self.config.policy_dirs.iter().chain(self.config.system_policy_dirs());
        let is_operators = folders.any(|folder| folder.canonicalize().is_ok_and(|it| file.starts_with(it)));
        let verify = || Ok(self.store.verify(file, &source.text));
        let verdict =
            self.caller.filter(|_| !is_operators).map_or_else(verify, |caller| as_user(caller, verify));
        let verdict = verdict.map_err(|cause| Unverified::Unread(source.label.clone(), cause))?;
        verdict.map(drop).map_err(|rejection| Unverified::Rejected(source.label.clone(), rejection))
    }
}

impl Config {
    /// What `warn` has to say of a policy. Under `enforce`, a policy with such a fault does not load.
    pub fn signature_warnings(&self, policy: &Policy, caller: Option<&Identity>) -> Vec<Notice> {
        let Some(signing) = self.signing.as_ref().filter(|it| !it.is_enforced) else { return Vec::new() };
        let faults = match PolicyVerifier::new(self, signing, caller) {
            Ok(verifier) => {
                let rejected = policy.sources().iter().filter_map(|source| verifier.verify(source).err());
                verifier.store.check_modes().err().map(Unverified::from).into_iter().chain(rejected).collect()
            }
            Err(fault) => vec![fault],
        };
        let faults = faults.into_iter().chain(self.check_preset(policy).err());
        faults
            .map(|fault| fault.to_string())
            .chain(signing.profile_warning.clone())
            .map(Notice::warning)
            .collect()
    }

    /// An agent's profile adds rules too. It is built into a policy only after it has been parsed.
    pub(crate) fn verify_profile(&mut self, profile: &Source) -> Result<(), Unverified> {
        let Some(signing) = self.signing.clone() else { return Ok(()) };
        let is_enforced = signing.is_enforced;
        match PolicyVerifier::new(self, &signing, None).and_then(|verifier| verifier.verify(profile)) {
            Err(fault @ Unverified::Rejected(..)) if !is_enforced => {
                self.signing = Some(Signing { profile_warning: Some(fault.to_string()), ..signing });
            }
            Err(fault) if is_enforced => return Err(fault),
            _ => {}
        }
        Ok(())
    }

    /// What is left to do for a session's policy, once it has been compiled.
    pub(crate) fn admit_signed(
        &self,
        policy: &mut Policy,
        caller: Option<&Identity>,
    ) -> Result<(), Unverified> {
        let warnings = self.signature_warnings(policy, caller);
        policy.notices.extend(warnings);
        self.signing.iter().filter(|it| it.is_enforced).try_for_each(|_| self.check_preset(policy))
    }

    /// Or any caller could pass over the signed policies by naming the laxest preset.
    fn check_preset(&self, policy: &Policy) -> Result<(), Unverified> {
        let Source { label, built_in, .. } = policy.source();
        let is_default =
            agentsh_policy::presets::find(&self.default_policy).is_some_and(|it| it.label == *label);
        if *built_in && !is_default { Err(Unverified::Preset(label.clone())) } else { Ok(()) }
    }
}
