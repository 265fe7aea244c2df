//! `git_rules`.

use agentsh_base::text::lossy;
use agentsh_policy::git::{RefChange, RefOp, Repo, is_ref_name, split_repo_pattern};
use agentsh_policy::glob::expand_braces;
use agentsh_policy::network::Host;
use agentsh_policy::{Policy, Rule};

use super::network::request_paths;
use super::{Section, distinct};
use crate::policy::examples::{self, NameShape, Path, overlaps};
use crate::policy::outline::YamlNode;

const USUAL_REFS: [&str; 3] = ["refs/heads/main", "refs/heads/x", "refs/tags/x"];

pub struct Pushes {
    refs: Vec<String>,
}

impl Pushes {
    pub fn new(rules: &[&YamlNode]) -> Self {
        let listed = rules.iter().flat_map(|rule| rule.words("refs"));
        let shapes: Vec<Path> = distinct(listed.flat_map(|(_, text)| request_paths(text)));
        let both = shapes.iter().flat_map(|one| shapes.iter().flat_map(|other| overlaps(one, other)));
        let paths = shapes.iter().cloned().chain(both.take(256)).flat_map(|it| examples::of_path(&it));
        let names = paths.filter(|path| is_ref_name(&path[1..])).map(|path| lossy(&path[1..]));
        Self { refs: distinct(names.chain(USUAL_REFS.map(str::to_owned))) }
    }
}

fn shapes(text: &str) -> Vec<(NameShape, Path)> {
    let alternatives = expand_braces(text).unwrap_or_default();
    let shape = |text: &String| {
        let (host, path) = split_repo_pattern(text).ok()?;
        examples::names(&host).pop().zip(request_paths(&path).pop())
    };
    alternatives.iter().filter_map(shape).collect()
}

fn change(repo: &Repo, (name, operation): &(String, RefOp)) -> RefChange {
    RefChange { repo: repo.clone(), name: name.clone(), operation: *operation }
}

impl Section for Pushes {
    type Shape = (NameShape, Path);
    type Subject = Repo;
    type Manner = (String, RefOp);

    fn title(&self) -> &'static str {
        "git_rules"
    }

    fn entries<'n>(&self, rule: &'n YamlNode) -> Vec<(&'n YamlNode, Vec<Self::Shape>)> {
        super::entries_or(rule, ("repos", "**"), shapes)
    }

    fn manners(&self, _: &YamlNode) -> Vec<Self::Manner> {
        self.refs.iter().flat_map(|name| RefOp::ALL.map(|operation| (name.clone(), operation))).collect()
    }

    fn instances(&self, (host, path): &Self::Shape) -> Vec<Repo> {
        let (hosts, paths) = (examples::of_name(host), examples::of_path(path));
        let hosts = hosts.iter().filter_map(|name| Host::parse(&lossy(name)));
        hosts
            .flat_map(|host| paths.iter().filter_map(move |it| Repo::new(host.clone(), &lossy(it))))
            .collect()
    }

    fn shared(&self, one: &Self::Shape, other: &Self::Shape) -> Vec<Repo> {
        let (hosts, paths) = (overlaps(&one.0, &other.0), overlaps(&one.1, &other.1));
        let both = hosts.iter().flat_map(|host| paths.iter().map(|path| (host.clone(), path.clone())));
        both.flat_map(|shape| self.instances(&shape)).collect()
    }

    fn matching<'p>(&self, policy: &'p Policy, repo: &Repo, manner: &Self::Manner) -> Vec<&'p Rule> {
        policy.git.matching(&change(repo, manner))
    }

    fn decide<'p>(&self, policy: &'p Policy, repo: &Repo, manner: &Self::Manner) -> Option<&'p Rule> {
        Some(policy.git.decide(&change(repo, manner)))
    }

    fn show(&self, repo: &Repo, manner: &Self::Manner) -> String {
        format!("push {}", change(repo, manner))
    }
}
