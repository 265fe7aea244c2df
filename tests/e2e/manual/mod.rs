//! The manual: its commands run, its examples load, its links resolve, and its generated pages are current.

mod examples;
mod generated;
mod links;
mod sessions;

use std::path::{Path, PathBuf};

const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

struct Page {
    /// From the project's root.
    path: PathBuf,
    text: String,
}

impl Page {
    fn read(path: impl AsRef<Path>) -> Self {
        let text = std::fs::read_to_string(Path::new(PROJECT).join(&path)).unwrap();
        Self { path: path.as_ref().to_owned(), text }
    }

    fn all_in(folder: &str) -> Vec<Self> {
        let names = Path::new(PROJECT).join(folder).read_dir().unwrap().map(|it| it.unwrap().file_name());
        let paths = names.map(|name| Path::new(folder).join(name));
        paths.filter(|path| path.extension().is_some_and(|it| it == "md")).map(Self::read).collect()
    }

    fn all() -> Vec<Self> {
        ["", "docs/guides", "docs/reference", "docs/background"].into_iter().flat_map(Self::all_in).collect()
    }

    /// Each fenced block, with its language.
    fn blocks(&self) -> impl Iterator<Item = (&str, &str)> {
        self.text.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'))
    }

    fn prose(&self) -> String {
        self.text.split("```").step_by(2).collect()
    }
}

#[test]
fn it_stays_short() {
    let words = |page: &Page| page.text.split_whitespace().count();
    for guide in Page::all_in("docs/guides") {
        assert!(words(&guide) < 900, "{:?} has {} words", guide.path, words(&guide));
    }
    let total: usize = Page::all().iter().map(words).sum();
    assert!(total < 30_000, "it has {total} words");
}
