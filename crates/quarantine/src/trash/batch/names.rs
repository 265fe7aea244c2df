//! New names and renames. They destroy nothing, so a record that cannot be written stops no call.

use std::time::Instant;

use agentsh_base::path::{beneath, split, subtree};
use rustix::fs::Stat;

use super::{Batch, BatchState};
use crate::node::{Time, is_folder};
use crate::trash::bookkeeping::{is_in_cache, is_passing};
use crate::trash::journal::{Added, JournalLine, Moved};

/// How many things a command has put on record one by one in folders that it made itself. After
/// that the folders stand for them, and unpacking costs no writes.
const LISTED_ONE_BY_ONE: usize = 200;

/// One end of a rename, as it was before.
#[derive(Clone, Copy)]
pub struct Renamed<'a> {
    pub path: &'a [u8],
    pub stat: Option<&'a Stat>,
    /// The policy keeps what is lost here.
    pub is_kept: bool,
}

impl Batch {
    /// The command has just created this file, symlink or folder.
    pub fn made(&self, path: &[u8], stat: &Stat) {
        {
            let mut state = self.state.lock();
            state.scratch.add(path, stat, Instant::now());
            state.dropped = Default::default();
        }
        if self.is_in_temporary_folder(path) {
            self.trash.strays.add(stat);
        }
        self.added(path, is_folder(stat), b"");
    }

    /// The command has just given the file at `from` another name.
    pub fn linked(&self, from: Renamed<'_>, to: Renamed<'_>) {
        let Some(stat) = to.stat else { return };
        if stat.st_nlink == 1 || self.is_own(stat) {
            return self.made(to.path, stat);
        }
        self.state.lock().scratch.add(to.path, stat, Instant::now());
        self.follow(from, to);
        self.added(to.path, false, if from.is_kept { from.path } else { b"" });
    }

    /// The command has just made this rename, or with `exchanged`, this exchange.
    pub fn renamed(&self, from: Renamed<'_>, to: Renamed<'_>, exchanged: bool) {
        // What comes from a cache or a staging folder is new here, and has no place to go back to.
        let is_new = |Renamed { path, stat, is_kept }: Renamed<'_>| {
            let is_staged =
                |stat| self.is_in_temporary_folder(path) && self.trash.strays.made_by(path, stat).is_some();
            !is_kept || stat.is_some_and(|stat| self.is_own(stat) || is_staged(stat))
        };
        let (own, other_own) = (is_new(from), exchanged.then(|| is_new(to)));
        let is_tree = from.stat.is_some_and(is_folder);
        let has_moved = {
            let mut state = self.state.lock();
            [from.path, to.path].into_iter().for_each(|path| state.touch(self.hash(path)));
            if is_tree || exchanged {
                state.forget_folders(from.path);
                state.forget_folders(to.path);
            }
            state.has_moved |= !own || other_own == Some(false);
            state.has_moved
        };
        // A folder of the command's own may hold files of the user's.
        if !own || (is_tree && (has_moved || !self.is_in_temporary_folder(from.path))) {
            self.follow(from, to);
        }
        if other_own == Some(false) {
            self.follow(to, from);
        }
        if own && !exchanged && !is_tree {
            return self.added(to.path, false, b"");
        }
        let is_unlisted =
            |path| self.is_in_temporary_folder(path) || is_in_cache(path, &self.header.workspace);
        if !has_moved && is_unlisted(from.path) && is_unlisted(to.path) {
            return;
        }
        // A trash that travels with its volume needs the renames too.
        let is_within = |base: &[u8]| [from.path, to.path].iter().all(|path| beneath(path, base).is_some());
        let near = (!own).then(|| self.writer_for(from.path).ok()).flatten();
        let near = near.filter(|writer| is_within(writer.store.base()));
        let (from, to, at) = (from.path.to_vec(), to.path.to_vec(), Time::now());
        let record = JournalLine::Moved(Moved { number: self.next_number(), from, to, at, own, other_own });
        let _ = near.map_or_else(|| self.home_writer(), Ok).and_then(|writer| writer.append(&[record]));
    }

    fn is_own(&self, stat: &Stat) -> bool {
        self.state.lock().scratch.find_inode(stat, Instant::now()).is_some()
    }

    fn follow(&self, from: Renamed<'_>, to: Renamed<'_>) {
        let strays = &self.trash.strays;
        let enters_temporary =
            self.is_in_temporary_folder(to.path) && !self.is_in_temporary_folder(from.path);
        let leaves = from.is_kept && (!to.is_kept || enters_temporary);
        let is_outside = || !to.is_kept || beneath(to.path, &self.header.workspace).is_none();
        let source = strays.source(from.path).filter(|_| is_outside());
        if let Some(source) = source.or_else(|| leaves.then(|| from.path.to_vec())) {
            strays.follow(to.path, source);
        }
    }

    fn added(&self, path: &[u8], is_folder: bool, link: &[u8]) {
        {
            let (hash, mut state) = (self.hash(path), self.state.lock());
            state.touch(hash);
            if link.is_empty() && !state.lost_names.contains_key(&hash) {
                if self.is_in_temporary_folder(path) || is_passing(path, &self.header.workspace) {
                    return;
                }
                if is_folder {
                    state.made_folders.insert(path.to_vec());
                }
                if state.made_folders.contains(split(path).0) {
                    state.listed += 1;
                    if state.listed > LISTED_ONE_BY_ONE {
                        return;
                    }
                }
            }
        }
        let added =
            Added { number: self.next_number(), path: path.to_vec(), at: Time::now(), link: link.to_vec() };
        let _ = self.home_writer().and_then(|writer| writer.append(&[JournalLine::Added(added)]));
    }
}

impl BatchState {
    fn forget_folders(&mut self, top: &[u8]) {
        self.made_folders.remove(top);
        self.made_folders.extract_if(subtree(top), |_| true).for_each(drop);
    }
}
