//! Open folders. Each listing is of one moment, so deleting while reading skips no entry.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use agentsh_base::path::join;
use agentsh_policy::files::Ops;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fs::{self, AtFlags, FileType, OFlags};
use rustix::io::{Errno, Result};

use crate::nodes::{Known, Name};
use crate::rules::Judge;
use crate::tree::Listed;
use crate::workspace::Workspace;

/// `.` and `..` come first.
const DOTS: usize = 2;

#[derive(Default)]
pub struct OpenFolders {
    counter: AtomicU64,
    listings: Mutex<FxHashMap<u64, Arc<[Listed]>>>,
}

impl Workspace {
    pub fn open_folder(&self, judge: &Judge<'_>, id: u64) -> Result<u64> {
        let _layout = self.shared.layout.read();
        if self.shared.nodes.lock().remains(id).is_none() {
            judge.check_reached(
                self.reach(id, OFlags::RDONLY | OFlags::DIRECTORY)?.path.as_deref(),
                Ops::LIST,
            )?;
        }
        Ok(self.folders.counter.fetch_add(1, Relaxed))
    }

    pub fn close_folder(&self, handle: u64) {
        self.folders.listings.lock().remove(&handle);
    }

    pub fn sync_folder(&self, id: u64) -> Result<()> {
        let layout = self.shared.layout.read();
        let folder = self.reach(id, OFlags::RDONLY | OFlags::DIRECTORY)?.file;
        drop(layout);
        fs::fsync(folder)
    }

    /// Offers `add` each entry from `offset` on, with the offset of the next, until it says that it is full.
    pub fn list(
        &self,
        (id, handle): (u64, u64),
        offset: u64,
        mut add: impl FnMut(u64, &[u8], &Known) -> bool,
    ) -> Result<()> {
        let _layout = self.shared.layout.read();
        let known = self.folders.listings.lock().get(&handle).filter(|_| offset > 0).cloned();
        if known.as_ref().is_some_and(|listing| offset as usize >= DOTS + listing.len()) {
            return Ok(());
        }
        let folder = self.reach(id, OFlags::PATH)?;
        let path = folder.path.ok_or(Errno::NOENT)?;
        let listing = known.map_or_else(|| self.tree.list(&path).map(Arc::from), Ok)?;
        self.folders.listings.lock().insert(handle, Arc::clone(&listing));

        let dots = [(&b"."[..], id), (&b".."[..], self.shared.nodes.lock().parent(id))];
        for (index, (name, id)) in dots.into_iter().enumerate().skip(offset as usize) {
            if add(
                index as u64 + 1,
                name,
                &Known { id, generation: 0, stat: folder.stat, ttl: Duration::ZERO },
            ) {
                return Ok(());
            }
        }
        for (index, entry) in listing.iter().enumerate().skip((offset as usize).saturating_sub(DOTS)) {
            let Some(known) = self.look_at(Name::new(id, &entry.name), entry, (&folder.file, &path)) else {
                continue;
            };
            if add((DOTS + index + 1) as u64, &entry.name, &known) {
                self.shared.nodes.lock().forget(known.id, 1);
                break;
            }
        }
        Ok(())
    }

    /// `None` if it has gone since the listing was made.
    fn look_at(&self, name: Name, entry: &Listed, (folder, path): (&OwnedFd, &[u8])) -> Option<Known> {
        let stat = if self.tree.holds_changes() {
            self.tree.stat(&join(path, &entry.name))
        } else {
            fs::statat(folder, &*entry.name, AtFlags::SYMLINK_NOFOLLOW)
        };
        match stat {
            Ok(stat) => Some(self.introduce(name, stat)),
            Err(Errno::NOENT) => None,
            // A folder that can be read but not searched still shows its names.
            Err(_) => {
                let mut stat = fs::fstat(folder).ok()?;
                let file_type = Some(entry.file_type).filter(|&it| it != FileType::Unknown);
                (stat.st_ino, stat.st_mode) =
                    (entry.inode, file_type.unwrap_or(FileType::RegularFile).as_raw_mode());
                Some(self.shared.nodes.lock().attach(Some(name), stat, false))
            }
        }
    }
}
