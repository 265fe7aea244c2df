//! The deps.dev service, after `api/v3alpha/api.proto`: licences, dates, provenance and scorecards.

use std::collections::{BTreeSet, HashMap};
use std::time::SystemTime;

use agentsh_policy::packages::Fact;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Answers;
use super::cache::now;
use super::service::{JsonService, MAX_PAGES, ServiceCalls, escape};
use crate::ProviderError;
use crate::package::{Package, tidy};

const BATCH: usize = 5000;

pub struct DepsDev(pub JsonService);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    #[serde(default)]
    responses: Vec<Value>,
    #[serde(default)]
    next_page_token: String,
}

/// What is kept of a version.
#[derive(Clone, Serialize, Deserialize)]
struct Insight {
    licence: String,
    published: Option<u64>,
    has_provenance: bool,
    project: Option<String>,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

impl Insight {
    fn of(version: &Value) -> Self {
        // How several licences relate is not said, so all are taken to apply.
        let licences: Vec<&str> = items(&version["licenses"]).filter_map(Value::as_str).collect();
        let licence =
            if licences.len() > 1 { format!("({})", licences.join(") AND (")) } else { licences.concat() };
        let published = version["publishedAt"].as_str().and_then(|time| humantime::parse_rfc3339(time).ok());
        let source = items(&version["relatedProjects"]).find(|it| it["relationType"] == "SOURCE_REPO");
        Self {
            licence: tidy(&licence, 1000),
            published: published
                .and_then(|time| Some(time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs())),
            has_provenance: items(&version["attestations"])
                .chain(items(&version["slsaProvenances"]))
                .any(|it| it["verified"] == true),
            project: source.and_then(|it| it["projectKey"]["id"].as_str()).map(|id| tidy(id, 300)),
        }
    }
}

fn system(package: &Package) -> String {
    package.ecosystem.as_str().to_ascii_uppercase()
}

/// Returns the responses that came, and why any are missing. Each repeats its request.
fn batch(calls: &ServiceCalls<'_>, path: &str, requests: &[Value]) -> (Vec<Value>, ProviderError) {
    let mut responses = Vec::new();
    for requests in requests.chunks(BATCH) {
        let mut body = json!({ "requests": requests });
        for _ in 0..MAX_PAGES {
            let page = match calls.call::<Page>(path, Some(&body)) {
                Ok(page) => page,
                Err(cause) => return (responses, cause),
            };
            responses.extend(page.responses);
            if page.next_page_token.is_empty() {
                break;
            }
            body["pageToken"] = json!(page.next_page_token);
        }
    }
    (responses, ProviderError::Partial)
}

impl DepsDev {
    /// One fact of each sort that it reports, at its worst.
    pub fn samples() -> [Fact; 4] {
        [Fact::Age { days: 0 }, Fact::Licence(String::new()), Fact::NoProvenance, Fact::Scorecard(0.0)]
    }

    pub fn default_version(&self, package: &Package) -> Option<String> {
        let path = format!("/v3alpha/systems/{}/packages/{}", system(package), escape(&package.name));
        let found: Value = self.0.calls().call(&path, None).ok()?;
        let version = items(&found["versions"]).find(|it| it["isDefault"] == true)?;
        version["versionKey"]["version"].as_str().map(str::to_owned)
    }

    /// `wanted` says which of [`Self::samples`] a rule asks about.
    pub fn ask(&self, packages: &[&Package], wanted: [bool; 4]) -> Answers {
        let [wants_age, _, _, wants_scores] = wanted;
        let calls = self.0.calls();
        let insights = self.versions(&calls, packages);
        let projects =
            insights.iter().flatten().filter_map(|it| it.project.as_deref()).filter(|_| wants_scores);
        let (scores, cause) = self.scores(&calls, &projects.collect());
        let mut answers = Answers::none_yet(packages.len());
        for (at, insight) in insights.iter().enumerate() {
            let Ok(insight) = insight.as_ref().map_err(|cause| answers.fail(cause)) else { continue };
            let facts = &mut answers.found[at];
            facts.push(Fact::Licence(insight.licence.clone()));
            facts.extend(
                insight
                    .published
                    .map(|time| Fact::Age { days: (now().saturating_sub(time) / 86_400) as u32 }),
            );
            facts.extend((!insight.has_provenance).then_some(Fact::NoProvenance));
            match insight.project.as_deref().filter(|_| wants_scores).map(|project| scores.get(project)) {
                Some(Some(score)) => facts.extend(score.map(Fact::Scorecard)),
                Some(None) => {
                    answers.fail(&cause);
                    continue;
                }
                None => {}
            }
            if wants_age && insight.published.is_none() {
                answers.fail("it has no publication date");
            }
        }
        answers
    }

    fn versions(
        &self,
        calls: &ServiceCalls<'_>,
        packages: &[&Package],
    ) -> Vec<Result<Insight, ProviderError>> {
        let cache = &self.0.cache;
        let known: Vec<Option<Insight>> = packages.iter().map(|it| cache.get(&it.key())).collect();
        let missing = packages
            .iter()
            .zip(&known)
            .filter(|(package, known)| known.is_none() && package.version.is_some());
        let request = |it: &Package| json!({ "versionKey": { "system": system(it), "name": it.name, "version": it.version } });
        let requests: Vec<Value> = missing.map(|(package, _)| request(package)).collect();
        let (responses, cause) = batch(calls, "/v3alpha/versionbatch", &requests);
        let answered = responses.iter().map(|response| {
            let part = |name: &str| response["request"]["versionKey"][name].as_str().unwrap_or_default();
            let found = Some(&response["version"]).filter(|version| version["versionKey"].is_object());
            (
                format!("{} {} {}", part("system").to_ascii_lowercase(), part("name"), part("version")),
                found.map(Insight::of),
            )
        });
        let answered: HashMap<String, Option<Insight>> = answered.collect();
        // A version that it does not know may be one from minutes ago, so that is no answer.
        cache.put(answered.iter().filter_map(|(key, found)| Some((key.clone(), found.as_ref()?))));
        let settle = |(package, known): (&&Package, Option<Insight>)| match known
            .map(Some)
            .or_else(|| answered.get(&package.key()).cloned())
        {
            Some(found) => found.ok_or(ProviderError::UnknownPackage),
            None if package.version.is_none() => Err(ProviderError::NoVersion),
            None => Err(cause.clone()),
        };
        packages.iter().zip(known).map(settle).collect()
    }

    /// Many projects have no scorecard, which is an answer too.
    fn scores(
        &self,
        calls: &ServiceCalls<'_>,
        projects: &BTreeSet<&str>,
    ) -> (HashMap<String, Option<f32>>, ProviderError) {
        let (cache, key) = (&self.0.cache, |id: &str| format!("project {id}"));
        let mut scores: HashMap<_, _> =
            projects.iter().filter_map(|&id| Some((id.to_owned(), cache.get(&key(id))?))).collect();
        let missing = projects.iter().filter(|&&id| !scores.contains_key(id));
        let requests: Vec<Value> = missing.map(|id| json!({ "projectKey": { "id": id } })).collect();
        let (responses, cause) = batch(calls, "/v3alpha/projectbatch", &requests);
        let answered = responses.iter().filter_map(|response| {
            let card = response["project"]["scorecard"].as_object();
            // Protobuf's JSON may leave out a zero.
            let score =
                card.map(|card| card.get("overallScore").and_then(Value::as_f64).unwrap_or(0.0) as f32);
            Some((response["request"]["projectKey"]["id"].as_str()?, score.filter(|&score| score >= 0.0)))
        });
        cache.put(answered.clone().map(|(id, score)| (key(id), score)));
        scores.extend(answered.map(|(id, score)| (id.to_owned(), score)));
        (scores, cause)
    }
}
