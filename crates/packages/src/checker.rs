//! Gathers facts about packages from the providers, and applies the rules to them.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use agentsh_policy::Decision;
use agentsh_policy::packages::{Action, Ecosystem, Fact, PackageRules};

use crate::config::ChecksConfig;
use crate::package::{Package, Supply};
use crate::providers::{Answers, DepsDev, Export, JsonService, Osv, OsvFolder};
use crate::report::{CheckReport, Finding, Unchecked};
use crate::typosquats;

const MAY_BE_PRIVATE: &str = "the name may be private, and package_checks.public does not list it";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Only what a name alone shows. No service is asked.
    Names,
    Full,
}

struct Providers {
    folder: Option<OsvFolder>,
    osv: Option<Osv>,
    export: Option<Export>,
    depsdev: Option<DepsDev>,
}

#[derive(derive_more::Debug)]
#[debug("{config:?}")]
pub struct Checker {
    pub config: ChecksConfig,
    cache_dir: PathBuf,
    /// Where OSV records are, if the config names no folder and one of these exists.
    usual_folders: Vec<PathBuf>,
    providers: OnceLock<Providers>,
}

impl Checker {
    /// Does no I/O.
    pub fn new(config: ChecksConfig, cache_dir: PathBuf, usual_folders: Vec<PathBuf>) -> Self {
        Self { config, cache_dir, usual_folders, providers: OnceLock::new() }
    }

    /// What its verdicts rest on, and so no session may change.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.config.folder().into_iter().chain([self.cache_dir.as_path()])
    }

    fn providers(&self) -> &Providers {
        self.providers.get_or_init(|| {
            let Self { config, cache_dir, .. } = self;
            let usual = || self.usual_folders.iter().map(PathBuf::as_path).find(|folder| folder.is_dir());
            let (records, ttl) = (config.folder().or_else(usual), config.cache_ttl());
            let service =
                |name| Some(JsonService::new(name, config.remote(name, records.is_some())?, cache_dir, ttl));
            let osv = service("osv").map(Osv);
            let export = config.export(records.is_some());
            let export = export.map(|remote| Export(JsonService::new("export", remote, cache_dir, ttl)));
            // A URL that is written down outranks a folder that is only found.
            let records =
                records.filter(|_| config.is_on("osv") && (export.is_none() || config.folder().is_some()));
            let folder = records.map(|folder| OsvFolder::new(folder, cache_dir, ttl));
            Providers { folder, osv, export, depsdev: service("depsdev").map(DepsDev) }
        })
    }

    /// The rules that wait for facts which no provider in use reports, each with that provider's name.
    pub fn idle_rules<'r>(&self, rules: &'r PackageRules) -> Vec<(&'r agentsh_policy::Rule, &'static str)> {
        let depsdev = &self.providers().depsdev;
        let advisory = |is_malware| {
            Fact::Advisory(agentsh_policy::packages::Advisory { is_malware, ..Default::default() })
        };
        let needs = [
            (self.config.is_on("local"), "local", vec![Fact::Typosquat { of: String::new() }]),
            (self.config.is_on("osv"), "osv", vec![advisory(true), advisory(false)]),
            (depsdev.is_some(), "depsdev", DepsDev::samples().into()),
        ];
        let missing = needs.into_iter().filter(|(is_there, ..)| !is_there);
        missing
            .filter_map(|(_, name, facts)| Some((facts.iter().find_map(|it| rules.asking_for(it))?, name)))
            .collect()
    }

    /// The version that a bare name stands for, as deps.dev has it.
    pub fn newest_version(&self, package: &Package) -> Option<String> {
        self.providers().depsdev.as_ref().filter(|_| self.may_tell(package))?.default_version(package)
    }

    fn is_private(&self, package: &Package) -> bool {
        self.config.private.matches(&package.name)
    }

    fn may_tell(&self, package: &Package) -> bool {
        let is_public = package.source == Supply::Public
            || (package.source == Supply::Registry && self.config.public.matches(&package.name));
        is_public && package.is_well_formed() && !self.is_private(package) && !self.config.forbids_telling()
    }

    /// That there may be more packages than those checked.
    pub fn incomplete(&self, cause: &str) -> Unchecked {
        let action = self.config.on_unresolved();
        // Or padding a lock file would turn every verdict on it into a warning.
        let action = if crate::error::is_excess(cause) { Action::Block } else { action };
        Unchecked { count: None, by: "resolver", cause: cause.to_owned(), action }
    }

    /// May block for as long as the services' timeouts.
    pub fn check(&self, rules: &PackageRules, packages: &[Package], depth: Depth) -> CheckReport {
        let mut packages: Vec<&Package> = packages.iter().collect();
        packages.sort_by_key(|it| (it.ecosystem, &it.name, &it.version, it.source, !it.is_new));
        packages.dedup_by(|one, other| {
            (&one.name, &one.version, one.ecosystem) == (&other.name, &other.version, other.ecosystem)
        });
        let mut report = CheckReport { packages: packages.len(), ..CheckReport::default() };
        let mut facts: Vec<Vec<Fact>> = vec![Vec::new(); packages.len()];
        if depth == Depth::Full && !packages.is_empty() {
            self.ask_providers(rules, &packages, &mut facts, &mut report.unchecked);
        }
        for (package, mut facts) in packages.into_iter().zip(facts) {
            if self.config.is_on("local") {
                self.add_local_facts(package, &mut facts);
            }
            facts.insert(0, Fact::Wanted);
            let start = report.findings.len();
            for fact in facts {
                let Some(verdict) = rules.decide(package.subject(), &fact) else { continue };
                // A rule on names has said all there is to say with the first fact.
                let is_said = report.findings[start..]
                    .iter()
                    .any(|it| it.fact == Fact::Wanted && it.rule.name == verdict.rule.name);
                let is_plain = verdict.action == Action::Allow
                    && !matches!(fact, Fact::Advisory(_) | Fact::Typosquat { .. });
                if !is_said && !is_plain {
                    report.findings.push(Finding {
                        package: package.clone(),
                        fact,
                        action: verdict.action,
                        rule: verdict.rule.clone(),
                    });
                }
            }
        }
        report
    }

    fn add_local_facts(&self, package: &Package, facts: &mut Vec<Fact>) {
        if package.is_new {
            facts.push(Fact::New);
        }
        if !self.is_private(package) {
            facts.extend(
                typosquats::imitated(package.ecosystem, &package.name)
                    .map(|of| Fact::Typosquat { of: of.to_owned() }),
            );
        }
        if let Some(licence) = &package.licence {
            facts.retain(|fact| fact.reason() != "license_unknown");
            if !facts.iter().any(|fact| matches!(fact, Fact::Licence(_))) {
                facts.push(Fact::Licence(licence.clone()));
            }
        }
    }

    fn ask_providers(
        &self,
        rules: &PackageRules,
        packages: &[&Package],
        facts: &mut [Vec<Fact>],
        unchecked: &mut Vec<Unchecked>,
    ) {
        let Providers { folder, osv, export, depsdev } = self.providers();
        let asking = DepsDev::samples().map(|fact| rules.asking_for(&fact));
        let wanted = asking.map(|rule| rule.is_some());
        let depsdev = depsdev.as_ref().filter(|_| wanted.contains(&true));
        let everyone: Vec<usize> = (0..packages.len()).collect();
        let (public, secret): (Vec<usize>, Vec<usize>) =
            everyone.iter().partition(|&&at| self.may_tell(packages[at]));
        // The operator's own packages are looked for too, but it is no failure if that cannot be done.
        let (own, hidden): (Vec<usize>, Vec<usize>) =
            secret.iter().partition(|&&at| self.is_private(packages[at]));
        let those = |chosen: &[usize]| chosen.iter().map(|&at| packages[at]).collect::<Vec<_>>();
        // OSV's service knows a crate only as its author spelt it.
        let may_be_missed = |&at: &usize| {
            let Package { ecosystem, name, is_typed, .. } = packages[at];
            let has_spellings = name.contains(|it: char| it.is_ascii_uppercase() || "-_".contains(it));
            osv.is_none() || (*is_typed && *ecosystem == Ecosystem::Cargo && has_spellings)
        };
        let for_export: Vec<usize> =
            public.iter().copied().filter(may_be_missed).chain(hidden.clone()).collect();
        let for_folder = if osv.is_some() && self.config.folder().is_none() { &secret } else { &everyone };

        let (advisories, exported, insights) = std::thread::scope(|scope| {
            let insights = depsdev.map(|it| scope.spawn(|| it.ask(&those(&public), wanted)));
            let advisories = osv.as_ref().map(|it| it.ask(&those(&public)));
            let exported = export.as_ref().map(|it| it.ask(&those(&for_export)));
            (advisories, exported, insights.and_then(|asking| asking.join().ok()))
        });
        let of_own = export.as_ref().map(|it| Answers { failure: None, ..it.ask(&those(&own)) });
        let answers: [(&str, &[usize], Option<Answers>); 5] = [
            (
                "osv",
                for_folder,
                folder.as_ref().filter(|_| !for_folder.is_empty()).map(|it| it.ask(&those(for_folder))),
            ),
            ("osv", &for_export, exported),
            ("osv", &own, of_own),
            ("osv", &public, advisories),
            ("depsdev", &public, insights),
        ];
        let mut fail = |by, count, cause: &str, action| {
            unchecked.extend((count > 0).then(|| Unchecked {
                count: Some(count),
                by,
                cause: cause.to_owned(),
                action,
            }));
        };
        for (by, asked, Answers { found, failure }) in
            answers.into_iter().filter_map(|(by, asked, it)| Some((by, asked, it?)))
        {
            for (&at, found) in asked.iter().zip(found) {
                let fresh: Vec<Fact> = found.into_iter().filter(|fact| !facts[at].contains(fact)).collect();
                facts[at].extend(fresh);
            }
            failure
                .into_iter()
                .for_each(|(count, cause)| fail(by, count, &cause, self.config.on_failure(by)));
        }
        if depsdev.is_some() {
            // Every install from a mirror would hear of it, if a preset's warnings were reason enough.
            let [age, licence, provenance, score] = asking
                .map(|rule| rule.is_some_and(|it| !it.origin.built_in || it.decision != Decision::Audit));
            let is_missed =
                |&at: &usize| age || provenance || score || (licence && packages[at].licence.is_none());
            let missed = hidden.iter().filter(|at| is_missed(at)).count();
            fail("depsdev", missed, MAY_BE_PRIVATE, self.config.on_failure("depsdev"));
            fail("depsdev", hidden.len() - missed, MAY_BE_PRIVATE, Action::Allow);
        }
    }
}
