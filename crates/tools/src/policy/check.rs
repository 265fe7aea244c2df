//! `policy check`: all that is worth saying about a policy that loads.

use agentsh_policy::Notice;

use crate::policy::diagnostic::{Annotation, Diagnostic, Gravity};
use crate::policy::sections::{self, Effort};
use crate::policy::shadows::Shadows;
use crate::policy::{Opened, expectations, risks};

const MAX_ABSENCES: usize = 20;

/// `notices` are those that a session would get at its start. A gap is an error where it would stop one.
pub fn check(opened: &Opened<'_>, notices: &[Notice], allow_degraded: bool) -> Vec<Diagnostic> {
    let (intended, mut found) = match expectations::intended(opened) {
        Ok(intended) => (intended, Vec::new()),
        Err(error) => {
            let source = opened.policy.sources().iter().find(|source| source.label == error.file);
            (Vec::new(), vec![Diagnostic::of_error(&error, source.map_or(&[], |source| &source.text))])
        }
    };
    let heard = notices.iter().filter(|notice| !notice.routine || (notice.degrades && !allow_degraded));
    found.extend(heard.map(|notice| of_notice(opened, notice, allow_degraded)));
    found.dedup_by(join_absences);

    let mut shadows = Shadows { opened, intended: &intended, effort: Effort::new(), found };
    sections::each(&[opened], &mut shadows);
    let mut found = shadows.found;
    if shadows.effort.is_spent() {
        let message =
            "this policy has too many rules to compare each with each; the later ones were not checked";
        found.push(Diagnostic::new(Gravity::Warning, "incomplete", message));
    }
    // A secret that a shadowed rule leaves open has been reported with its cause.
    let shown: Vec<String> = found.iter().flat_map(|it| it.examples.clone()).chain(intended).collect();
    found.extend(risks::find(opened, &shown));
    found.extend(risks::in_environment(opened));
    found.sort_by_cached_key(|diagnostic| {
        let place = diagnostic.labels.first();
        (
            diagnostic.level,
            place.map(|it| (opened.files.iter().position(|file| file.label == it.file), it.line)),
        )
    });
    found
}

/// Makes one diagnostic of those about the paths of one rule that this host lacks.
fn join_absences(next: &mut Diagnostic, first: &mut Diagnostic) -> bool {
    let path = next.message.strip_suffix(" does not exist on this host").and_then(|it| it.split_once(": "));
    let is_same_rule = next.labels == first.labels && first.message.contains(" does not exist on this host");
    let Some((_, path)) = path.filter(|_| is_same_rule) else { return false };
    match first.message.matches(", nor ").count() {
        ..MAX_ABSENCES => first.message += &format!(", nor {path}"),
        MAX_ABSENCES => first.message += ", nor others",
        _ => {}
    }
    true
}

fn of_notice(opened: &Opened<'_>, notice: &Notice, allow_degraded: bool) -> Diagnostic {
    // One that is about a place starts with it.
    let placed = opened.files.iter().find_map(|file| {
        let (line, text) = notice.text.strip_prefix(&file.label)?.strip_prefix(':')?.split_once(": ")?;
        Some((Annotation::at_line(file, line.parse().ok()?, ""), text))
    });
    let text = placed.as_ref().map_or(notice.text.as_str(), |(_, text)| text);
    let diagnostic = match (notice.degrades, allow_degraded) {
        (true, false) => Diagnostic::new(
            Gravity::Error,
            "unenforced",
            format!("{text}, and sandbox.allow_degraded is false"),
        ),
        (true, true) => Diagnostic::new(Gravity::Warning, "unenforced", text),
        (false, _) => Diagnostic::new(Gravity::Warning, "notice", text),
    };
    placed.into_iter().fold(diagnostic, |diagnostic, (label, _)| diagnostic.at(label))
}
