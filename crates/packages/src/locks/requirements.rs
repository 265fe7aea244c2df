//! pip's requirements files.

use std::path::Path;

use agentsh_policy::packages::Ecosystem;

use super::bounds;
use crate::LockError;
use crate::commands::{Line, OptionStyle, Options};
use crate::package::Package;

const MAX_FILES: usize = 100;
/// Room for a package with thousands of hashes.
const MAX_LINE_BYTES: usize = 1 << 20;
const INCLUDING: &str = "-r --requirement";
/// Python ends a line at each of these.
const LINE_ENDS: [char; 10] =
    ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];

#[derive(Debug, Default)]
pub struct Requirements {
    pub packages: Vec<Package>,
    /// It may name another index, itself or through a file that is not read here.
    pub may_name_index: bool,
    /// It holds more than names, versions and hashes, such as a path or a URL.
    pub has_more: bool,
    /// The local files that it includes, and that are not yet read.
    included: Vec<String>,
}

impl Requirements {
    /// No package is taken to come from the built-in index if any may not.
    pub fn into_packages(mut self) -> Vec<Package> {
        self.packages.iter_mut().for_each(|it| it.host = self.may_name_index.then(String::new));
        self.packages
    }
}

/// A file with all that it includes. `opening` hears of each file.
pub fn read(first: &Path, opening: &mut dyn FnMut(&Path)) -> Result<Requirements, LockError> {
    let (mut all, mut waiting) = (Requirements::default(), vec![first.to_owned()]);
    let (mut files, mut bytes) = (1, 0);
    while let Some(file) = waiting.pop() {
        opening(&file);
        let failed = |cause: LockError| cause.in_file(&file);
        let text = super::read_text(&file).map_err(|cause| failed(cause.into()))?;
        bytes += text.len() as u64;
        if bytes > super::MAX_FILE_BYTES {
            return Err(LockError::OverLimit("it and the files that it includes are larger than", 64, "MiB")
                .in_file(first));
        }
        let one = parse(&text).map_err(failed)?;
        all.packages.extend(one.packages);
        all.may_name_index |= one.may_name_index;
        all.has_more |= one.has_more;
        bounds::check_count(all.packages.len()).map_err(failed)?;
        files += one.included.len();
        if files > MAX_FILES {
            return Err(LockError::OverLimit("it includes more than", MAX_FILES, "files").in_file(first));
        }
        waiting.extend(one.included.iter().map(|it| file.with_file_name(it)));
    }
    Ok(all)
}

pub fn parse(text: &str) -> Result<Requirements, LockError> {
    let known = Options::new(
        &[INCLUDING, "-e --editable --hash"],
        "--require-hashes --pre",
        OptionStyle::Abbreviated,
    );
    let (mut found, mut line) = (Requirements::default(), String::new());
    for part in text.replace("\r\n", "\n").split(LINE_ENDS).chain([""]) {
        if line.len() + part.len() > MAX_LINE_BYTES {
            return Err(LockError::OverLimit("it has a line longer than", 1, "MiB"));
        }
        // A comment is not continued, and ends what was.
        let is_comment = part.trim_start().starts_with('#');
        line += if is_comment { "" } else { part.trim_end_matches('\\') };
        if part.ends_with('\\') && !is_comment {
            continue;
        }
        let words: Vec<String> =
            line.split_whitespace().take_while(|it| !it.starts_with('#')).map(str::to_owned).collect();
        line.clear();
        let (spec, options) = words.split_at(words.iter().take_while(|word| !word.starts_with('-')).count());
        let options = Line::parse(options, &known, &[]);
        for file in options.values(INCLUDING) {
            let is_remote = file.contains("://");
            found.may_name_index |= is_remote;
            found.included.extend((!is_remote).then(|| file.trim_matches(['"', '\'']).to_owned()));
        }
        let named = Package::named(Ecosystem::Pypi, &spec.join(" "));
        found.may_name_index |=
            !options.has_only("-r --requirement -e --editable --hash --require-hashes --pre");
        found.has_more |=
            found.may_name_index || options.has("-e --editable") || (named.is_none() && !spec.is_empty());
        found.packages.extend(named.map(|it| Package { is_new: false, ..it }));
        bounds::check_count(found.packages.len())?;
        if found.included.len() > MAX_FILES {
            return Err(LockError::OverLimit("it includes more than", MAX_FILES, "files"));
        }
    }
    Ok(found)
}
