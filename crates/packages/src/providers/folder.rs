//! A folder of OSV records, for a host with no network.
//!
//! It may hold some hundred thousand files, so which of them name which package is kept in the cache.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use agentsh_policy::packages::{Ecosystem, Fact};
use parking_lot::Mutex;

use super::Answers;
use super::cache::Cache;
use super::record::OsvRecord;
use crate::ProviderError;
use crate::package::Package;
use agentsh_base::stamp::FileStamp;

const MAX_DEPTH: usize = 8;
/// Names are spread over this many entries of the cache, so that a check parses few of them.
const SHELVES: u32 = 4096;
const STAMPS_KEY: &str = "stamps";

type Bucket = BTreeMap<String, Vec<PathBuf>>;
/// Each folder as it was when it was listed, and what could not be read.
type Survey = (Vec<(PathBuf, FileStamp)>, Option<String>);

pub struct OsvFolder {
    path: PathBuf,
    cache: Cache,
    indexing: Mutex<()>,
}

fn label(ecosystem: Ecosystem, name: &str) -> (String, String) {
    let label = format!("{} {}", ecosystem.as_str(), ecosystem.normalize(name));
    let shelf =
        label.bytes().fold(0_u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into())) % SHELVES;
    (shelf.to_string(), label)
}

fn read(file: &Path) -> Result<OsvRecord, ProviderError> {
    let text = crate::locks::read_text(file)
        .map_err(|cause| ProviderError::Unreadable { file: file.to_owned(), cause: cause.to_string() })?;
    serde_json::from_str(&text).map_err(|_| ProviderError::NotARecord(file.to_owned()))
}

impl OsvFolder {
    pub fn new(path: &Path, cache_dir: &Path, ttl: Duration) -> Self {
        // An index must outlast the check that it is made for.
        let cache = Cache::new(cache_dir, "records", path, ttl.max(Duration::from_secs(60)));
        Self { path: path.to_owned(), cache, indexing: Mutex::default() }
    }

    pub fn ask(&self, packages: &[&Package]) -> Answers {
        let _turn = self.indexing.lock();
        let is_current =
            |(stamps, _): &Survey| stamps.iter().all(|(folder, stamp)| FileStamp::of(folder) == *stamp);
        // The margin keeps the shelves from expiring while they are read.
        let survey =
            self.cache.get_within(STAMPS_KEY, self.cache.ttl - Duration::from_secs(30)).filter(is_current);
        let (_, problem) = survey.unwrap_or_else(|| self.index());
        let mut answers = Answers::none_yet(packages.len());
        for (at, package) in packages.iter().enumerate() {
            let (shelf, label) = label(package.ecosystem, &package.name);
            let mut failure =
                problem.clone().or(package.version.is_none().then(|| ProviderError::NoVersion.to_string()));
            let shelf = self.cache.get::<Bucket>(&shelf);
            failure = failure.or(shelf.is_none().then(|| "the index of its records is damaged".to_owned()));
            for file in shelf.iter().filter_map(|shelf| shelf.get(&label)).flatten() {
                match read(&self.path.join(file)) {
                    Ok(record) if record.affects(package) => {
                        answers.found[at].extend(record.advisory(package).map(Fact::Advisory))
                    }
                    Ok(_) => {}
                    Err(cause) => failure = Some(cause.to_string()),
                }
            }
            failure.into_iter().for_each(|cause| answers.fail(&cause));
        }
        answers
    }

    fn index(&self) -> Survey {
        let mut shelves: BTreeMap<String, Bucket> =
            (0..SHELVES).map(|shelf| (shelf.to_string(), Bucket::new())).collect();
        let (mut stamps, mut problem, mut records) = (Vec::new(), None, 0);
        let mut waiting = vec![(self.path.clone(), 0)];
        while let Some((folder, depth)) = waiting.pop() {
            stamps.push((folder.clone(), FileStamp::of(&folder)));
            let entries = folder
                .read_dir()
                .map_err(|cause| problem = Some(format!("cannot read {}: {cause}", folder.display())));
            for entry in entries
                .into_iter()
                .flatten()
                .flatten()
                .filter(|it| !it.file_name().as_encoded_bytes().starts_with(b"."))
            {
                let path = entry.path();
                if path.extension().is_some_and(|it| it == "json") {
                    let Ok(record) = read(&path).map_err(|cause| problem = Some(cause.to_string())) else {
                        continue;
                    };
                    records += 1;
                    for (shelf, label) in record.subjects().map(|(ecosystem, name)| label(ecosystem, &name)) {
                        let files = shelves.entry(shelf).or_default().entry(label).or_default();
                        files.push(path.strip_prefix(&self.path).unwrap_or(&path).to_owned());
                        files.dedup();
                    }
                } else if path.is_dir() && depth < MAX_DEPTH {
                    waiting.push((path, depth + 1));
                }
            }
        }
        let survey =
            (stamps, problem.or((records == 0).then(|| format!("{} holds no record", self.path.display()))));
        self.cache.put(shelves);
        self.cache.put([(STAMPS_KEY.to_owned(), &survey)]);
        survey
    }
}
