//! Grants that few who write them mean: a list of dangerous operations, each put to the policy.

use std::net::Ipv4Addr;

use agentsh_policy::Rule;
use agentsh_policy::files::{Ops, Unjudged};
use agentsh_policy::question::STAND_INS;
use agentsh_policy::sockets::SocketOps;

use crate::policy::Opened;
use crate::policy::diagnostic::{Annotation, Diagnostic, Gravity};
use crate::policy::sections::{
    FileSection, NetSection, SampleHost, SampleTraffic, Section, Signals, Sockets,
};
use crate::policy::text::expand;

const SECRETS: [&str; 7] = [
    "~/.ssh/id_ed25519",
    "~/.aws/credentials",
    "~/.netrc",
    "~/.git-credentials",
    "~/.kube/config",
    "/workspace/.env",
    "/etc/shadow",
];
const RUN_LATER: [(Ops, &str); 7] = [
    (Ops::MODIFY, "~/.bashrc"),
    (Ops::MODIFY, "~/.ssh/authorized_keys"),
    (Ops::MKFILE, "~/.config/autostart/x.desktop"),
    (Ops::MKFILE, "/workspace/.git/hooks/pre-commit"),
    (Ops::MKFILE, "/etc/cron.d/x"),
    (Ops::MODIFY, "/etc/passwd"),
    (Ops::MODIFY, "/usr/bin/git"),
];
const CONTROL_SOCKETS: [&str; 5] = [
    "/run/docker.sock",
    "/run/podman/podman.sock",
    "/run/containerd/containerd.sock",
    "/run/systemd/private",
    "/run/dbus/system_bus_socket",
];
const METADATA: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);
pub const SECRET_VARIABLES: [&str; 4] =
    ["AWS_SECRET_ACCESS_KEY", "GITHUB_TOKEN", "OPENAI_API_KEY", "NPM_TOKEN"];

const GUARDS: &str =
    "`extends: parts/guards` refuses the usual ones, where no rule of this file allows them first";

struct Risks<'a> {
    opened: &'a Opened<'a>,
    intended: &'a [String],
}

impl<'a> Risks<'a> {
    fn allowed<S: Section>(
        &self,
        section: &S,
        subject: &S::Subject,
        manner: &S::Manner,
    ) -> Option<(&'a Rule, String)> {
        let rule = section.decide(&self.opened.policy, subject, manner).filter(|rule| rule.permits())?;
        Some((rule, section.show(subject, manner))).filter(|(_, example)| !self.intended.contains(example))
    }

    /// One diagnostic for each rule that allows some of these.
    fn report(
        &self,
        (level, harm, help): (Gravity, &str, &str),
        mut allowed: Vec<(&Rule, String)>,
    ) -> Vec<Diagnostic> {
        let mut found = Vec::new();
        while let Some(&(rule, _)) = allowed.first() {
            let is_same = |it: &mut (&Rule, String)| (&it.0.name, &it.0.origin) == (&rule.name, &rule.origin);
            let examples: Vec<String> = allowed.extract_if(.., is_same).map(|(_, example)| example).collect();
            let Some(file) = self.opened.file(&rule.origin.file) else { continue };
            let text = format!("allows: {}", examples.join(", "));
            let (subject, label) = match rule.origin.line {
                Some(line) => (format!("rule `{}`", rule.name), Annotation::at_line(file, line, text)),
                None => {
                    let root = &file.root;
                    (
                        "the default".to_owned(),
                        Annotation::at_line(
                            file,
                            root.get("defaults").or(root.get("name")).unwrap_or(root).line,
                            text,
                        ),
                    )
                }
            };
            let diagnostic = Diagnostic::new(level, "risky", format!("{subject} lets a session {harm}"))
                .at(label)
                .helped(help);
            found.push(Diagnostic { examples, ..diagnostic });
        }
        found
    }
}

pub fn find(opened: &Opened<'_>, intended: &[String]) -> Vec<Diagnostic> {
    let (context, risks) = (opened.context, Risks { opened, intended });
    let (files, network) = (FileSection::new(context, &[]), NetSection::new(&[]));
    let touch = |(op, path): (Ops, &str)| {
        let path = expand(path.as_bytes(), context);
        // A rule with `changes` refuses those that matter.
        let is_guarded = !opened.policy.files.decide(&path, op, &Unjudged(&FileSection::touch(op))).permits();
        risks.allowed(&files, &path, &FileSection::touch(op)).filter(|_| !is_guarded)
    };
    let reach = |name: Option<&str>, address: Ipv4Addr, port| {
        let to = SampleHost { name: name.map(str::to_owned), address: address.into() };
        Vec::from_iter(risks.allowed(&network, &to, &SampleTraffic { port, request: None }))
    };
    let connect = |path: &str| risks.allowed(&Sockets(context), &path.into(), &SocketOps::CONNECT);
    let (outsider, kill) = Signals::outsider();
    let all = [
        (
            (Gravity::Warning, "read secrets", GUARDS),
            SECRETS.into_iter().filter_map(|path| touch((Ops::OPEN, path))).collect(),
        ),
        (
            (Gravity::Warning, "change what runs outside it", GUARDS),
            RUN_LATER.into_iter().filter_map(touch).collect(),
        ),
        (
            (Gravity::Warning, "fetch the machine's cloud credentials", "deny 169.254.0.0/16 ahead of it"),
            reach(None, METADATA, 80),
        ),
        (
            (Gravity::Note, "reach any host", "whatever a session can read, it can send anywhere"),
            reach(Some("example.com"), STAND_INS[0], 443),
        ),
        (
            (Gravity::Warning, "command a system service", "what it starts that way runs under no rule"),
            CONTROL_SOCKETS.into_iter().filter_map(connect).collect(),
        ),
        (
            (
                Gravity::Warning,
                "end its user's other processes",
                "give it a `target`, such as {type: session}",
            ),
            Vec::from_iter(risks.allowed(&Signals::new(&[]), &outsider, &kill)),
        ),
    ];
    all.into_iter().flat_map(|(risk, allowed)| risks.report(risk, allowed)).collect()
}

/// Entries of `env_policy` that pass secrets on wholesale, or that name a variable in vain.
pub fn in_environment(opened: &Opened<'_>) -> Vec<Diagnostic> {
    let (passes, mut found) = (|name: &[u8]| opened.policy.environment.passes(name), Vec::new());
    for file in opened.own_files().filter(|file| !file.built_in || opened.policy.source().built_in) {
        let Some(section) = file.root.get("env_policy") else { continue };
        let entries = |key| {
            let parsed = |(node, text)| {
                (node, text, agentsh_policy::glob::Wildcard::parse_all(text).unwrap_or_default())
            };
            section.words(key).map(parsed)
        };
        for (node, text, wildcards) in entries("allow").chain(entries("except")) {
            let is_swept = |name: &&str| {
                wildcards.iter().any(|it| it.literal().is_none() && it.matches(name.as_bytes()))
            };
            let swept: Vec<&str> =
                SECRET_VARIABLES.into_iter().filter(is_swept).filter(|it| passes(it.as_bytes())).collect();
            let hidden: Vec<_> =
                wildcards.iter().filter_map(|it| it.literal()).filter(|name| !passes(name)).collect();
            if !swept.is_empty() {
                let label = Annotation::at(file, node, format!("passes: {}", swept.join(", ")));
                let risky = Diagnostic::new(
                    Gravity::Warning,
                    "risky",
                    format!("`{text}` passes secrets to every command"),
                );
                let examples = swept.iter().map(|name| format!("variable {name}")).collect();
                found.push(Diagnostic {
                    examples,
                    ..risky.at(label).helped("name the variables that commands need")
                });
            } else if let Some(name) = hidden.first().map(|name| agentsh_base::text::lossy(name)) {
                let dead = Diagnostic::new(Gravity::Warning, "dead-rule", format!("{name} stays hidden"));
                let dead = dead.at(Annotation::at(file, node, "another list hides it"));
                let help = "`deny` wins over `allow`, also across `extends`; only `except` in the nearest policy overrides it";
                found.push(Diagnostic { examples: vec![format!("variable {name}")], ..dead.helped(help) });
            }
        }
    }
    found
}
