//! Links between the pages, and from the code to them.

use std::path::Path;
use std::process::Command;

use super::{PROJECT, Page};

/// As GitHub makes them from headings.
fn anchors(page: &Page) -> Vec<String> {
    let anchor = |line: &str| {
        let title = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.chars().filter(|&it| it.is_alphanumeric() || "-_".contains(it)).collect()
    };
    page.prose().lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_link_resolves() {
    let (mut count, mut broken) = (0, Vec::new());
    for page in Page::all() {
        let prose = page.prose();
        let targets = prose.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for target in targets.filter(|target| !target.starts_with("https://")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let path = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
            let has_anchor = || anchors(&Page::read(&path)).iter().any(|known| known == anchor);
            if !Path::new(PROJECT).join(&path).exists() || !(anchor.is_empty() || has_anchor()) {
                broken.push(format!("{}: {target}", page.path.display()));
            }
            count += 1;
        }
    }
    assert!(broken.is_empty() && count > 100, "of {count}: {broken:#?}");
}

#[test]
fn the_readme_lists_every_page() {
    let readme = Page::read("README.md").text;
    for page in Page::all().iter().filter(|page| page.path != Path::new("README.md")) {
        assert!(readme.contains(&format!("]({})", page.path.display())), "{:?}", page.path);
    }
}

#[test]
fn every_page_that_the_code_names_exists() {
    let mut grep = Command::new("grep");
    grep.args(["-rhoE", r"\bdocs/[a-z/-]+\.md", "crates", "shim", "packaging", "proto", "scripts"]);
    let named = crate::packaging::output(grep.current_dir(PROJECT));
    named.lines().for_each(|page| assert!(Path::new(PROJECT).join(page).exists(), "{page}"));
}
