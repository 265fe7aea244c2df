//! The OSV service, after `osv_service_v1.proto`.
//!
//! A batch query gives only ids, so each record is then fetched for its severity.

use std::collections::{BTreeSet, HashMap};

use agentsh_policy::packages::{Advisory, Fact};
use serde::Deserialize;
use serde_json::json;

use super::Answers;
use super::record::{OsvRecord, ecosystem_name};
use super::service::{JsonService, MAX_PAGES, ServiceCalls, escape, in_parallel};
use crate::ProviderError;
use crate::package::Package;

const BATCH: usize = 1000;

pub struct Osv(pub JsonService);

#[derive(Deserialize)]
struct OsvBatch {
    #[serde(default)]
    results: Vec<OsvPage>,
}

#[derive(Deserialize)]
struct OsvPage {
    #[serde(default)]
    vulns: Vec<AdvisoryId>,
    #[serde(default, alias = "nextPageToken")]
    next_page_token: String,
}

#[derive(Deserialize)]
struct AdvisoryId {
    id: String,
}

/// The ids for one package so far, and why there may be more.
#[derive(Default)]
struct Listing {
    ids: BTreeSet<String>,
    failure: Option<ProviderError>,
}

impl Osv {
    pub fn ask(&self, packages: &[&Package]) -> Answers {
        let (cache, calls) = (&self.0.cache, self.0.calls());
        let mut answers = Answers::none_yet(packages.len());
        let mut known: Vec<Option<Vec<Advisory>>> = packages.iter().map(|it| cache.get(&it.key())).collect();
        let missing: Vec<usize> = (0..packages.len()).filter(|&at| known[at].is_none()).collect();
        let listings = list(&calls, &missing.iter().map(|&at| packages[at]).collect::<Vec<_>>());
        let records = fetch(&calls, &listings.iter().flat_map(|it| &it.ids).collect::<BTreeSet<_>>());

        let (mut whole, mut failures) = (Vec::new(), HashMap::new());
        for (&at, listing) in missing.iter().zip(&listings) {
            let (package, mut failure, mut advisories) = (packages[at], listing.failure.clone(), Vec::new());
            for id in &listing.ids {
                match records.get(id.as_str()) {
                    // With no version, the service lists those of every version.
                    Some(Ok(record)) if package.version.is_none() && !record.affects(package) => {}
                    Some(Ok(record)) => advisories.extend(record.advisory(package)),
                    unread => {
                        failure = Some(
                            unread
                                .and_then(|it| it.as_ref().err())
                                .map_or(ProviderError::Partial, Clone::clone),
                        );
                        // The id alone says that much.
                        let is_malware = id.starts_with("MAL-") && package.version.is_some();
                        advisories.extend(is_malware.then(|| Advisory {
                            id: id.clone(),
                            is_malware,
                            ..Advisory::default()
                        }));
                    }
                }
            }
            match failure {
                Some(cause) => _ = failures.insert(at, cause),
                None => whole.push((package.key(), advisories.clone())),
            }
            known[at] = Some(advisories);
        }
        cache.put(whole);
        for (at, advisories) in known.into_iter().enumerate() {
            answers.found[at].extend(advisories.into_iter().flatten().map(Fact::Advisory));
            if let Some(cause) =
                failures.get(&at).or(packages[at].version.is_none().then_some(&ProviderError::NoVersion))
            {
                answers.fail(cause);
            }
        }
        answers
    }
}

fn list(calls: &ServiceCalls<'_>, packages: &[&Package]) -> Vec<Listing> {
    let mut listings: Vec<Listing> = packages.iter().map(|_| Listing::default()).collect();
    // Each query is paged by itself, and only those with more to come are sent again.
    let mut waiting: Vec<(usize, String)> = (0..packages.len()).map(|at| (at, String::new())).collect();
    let mut cause = ProviderError::Partial;
    for _ in 0..MAX_PAGES + packages.len() / BATCH {
        let batch = &waiting[..waiting.len().min(BATCH)];
        let query = |(at, token): &(usize, String)| {
            let package = packages[*at];
            let mut query = json!({ "package": { "name": package.name, "ecosystem": ecosystem_name(package.ecosystem) } });
            package.version.iter().for_each(|version| query["version"] = json!(version));
            Some(token)
                .filter(|it| !it.is_empty())
                .into_iter()
                .for_each(|token| query["page_token"] = json!(token));
            query
        };
        if batch.is_empty() {
            break;
        }
        let body = json!({ "queries": batch.iter().map(query).collect::<Vec<_>>() });
        let pages = match calls.call::<OsvBatch>("/v1/querybatch", Some(&body)) {
            // Only their order says which answer is whose.
            Ok(OsvBatch { results }) if results.len() == batch.len() => results,
            outcome => {
                cause = outcome.err().unwrap_or(cause);
                break;
            }
        };
        let asked: Vec<_> = waiting.drain(..pages.len()).collect();
        for ((at, _), page) in asked.into_iter().zip(pages) {
            listings[at].ids.extend(page.vulns.into_iter().map(|listed| listed.id));
            waiting.extend(Some((at, page.next_page_token)).filter(|(_, token)| !token.is_empty()));
        }
    }
    waiting.into_iter().for_each(|(at, _)| listings[at].failure = Some(cause.clone()));
    listings
}

fn fetch<'a>(
    calls: &ServiceCalls<'_>,
    ids: &BTreeSet<&'a String>,
) -> HashMap<&'a str, Result<OsvRecord, ProviderError>> {
    let ids: Vec<&str> = ids.iter().map(|id| id.as_str()).collect();
    let get = |&id: &&'a str| (id, calls.call(&format!("/v1/vulns/{}", escape(id)), None));
    in_parallel(&ids, get).into_iter().collect()
}
