//! Those who know about packages: OSV, its export, a folder of its records, and deps.dev.

mod cache;
mod depsdev;
mod export;
mod folder;
mod osv;
mod record;
mod service;
mod versions;

use agentsh_policy::packages::Fact;

pub use self::depsdev::DepsDev;
pub use self::export::Export;
pub use self::folder::OsvFolder;
pub use self::osv::Osv;
pub use self::service::JsonService;

pub struct Answers {
    /// For each package that was asked about, in order.
    pub found: Vec<Vec<Fact>>,
    /// For how many of them that may not be all, and the first cause.
    pub failure: Option<(usize, String)>,
}

impl Answers {
    fn none_yet(count: usize) -> Self {
        Self { found: vec![Vec::new(); count], failure: None }
    }

    /// Notes one more package that is not fully checked.
    fn fail(&mut self, cause: impl ToString) {
        self.failure.get_or_insert_with(|| (0, cause.to_string())).0 += 1;
    }
}
