//! Compiling a policy for no real machine, as tests and benchmarks do.

use crate::{Context, LoadError, Platform, Policy, Protected, Source, ValueError, presets};

/// It has every path and the presets, and no symlink or variable.
pub struct Plain;

impl Platform for Plain {
    fn find(&self, name: &str, _: &Source) -> Result<Source, ValueError> {
        presets::find(name).ok_or_else(|| ValueError::unknown("policy", name, &presets::NAMES))
    }

    fn resolve(&self, path: &[u8]) -> Vec<u8> {
        path.to_vec()
    }

    fn exists(&self, _: &[u8]) -> bool {
        true
    }

    fn variable(&self, _: &str) -> Option<Vec<u8>> {
        None
    }
}

impl Policy {
    /// For a session in `/srv/app` whose home is `/home/u`. Nothing of the engine's is protected.
    pub fn imagined(text: &str) -> Result<Self, LoadError> {
        let context = Context {
            workspace: b"/srv/app".to_vec(),
            homes: vec![b"/home/u".to_vec()],
            protected: Protected::default(),
            system: Vec::new(),
            host: &Plain,
        };
        let text = text.as_bytes().to_vec().into();
        Self::compile(Source { label: "test.yml".to_owned(), text, built_in: false }, &context)
    }
}
