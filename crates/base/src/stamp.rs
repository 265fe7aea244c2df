//! Tells whether a file has changed, without reading it.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Differs once a file has been edited, replaced, made or removed. The default is that of no file.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct FileStamp(Option<(u64, u64, i64, i64)>);

impl FileStamp {
    pub fn exists(self) -> bool {
        self.0.is_some()
    }

    pub fn of(file: &Path) -> Self {
        file.metadata().map(|found| Self::from(&found)).unwrap_or_default()
    }
}

impl From<&Metadata> for FileStamp {
    fn from(found: &Metadata) -> Self {
        Self(Some((found.ino(), found.len(), found.ctime(), found.ctime_nsec())))
    }
}
