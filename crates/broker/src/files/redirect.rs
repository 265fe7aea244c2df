//! `redirect` rules. The call is made on the other path, and judged there.

use agentsh_policy::files::{FileTarget, Ops};
use rustix::fs::{self, Mode};
use rustix::io::{Errno, Result};

use super::FileBroker;
use super::resolve::{Last, Place, lexical};
use crate::caller::Act;
use crate::interfaces::record::Subject;

impl FileBroker<'_> {
    /// Where `path` leads for a call that does one of `ops`.
    pub(super) fn resolve_for(&self, ops: Ops, (folder, path): (i32, &[u8]), last: Last) -> Result<Place> {
        let found = self.resolve_own(folder, path, last);
        let named = match &found {
            _ if !self.session.has_redirects => None,
            Ok(place) if place.is_anonymous || place.held.is_some() => None,
            Ok(place) => Some(place.path.clone()),
            // The folder that it names need not exist.
            Err(Errno::NOENT) => {
                lexical(&self.start(folder, path)?.path, path).map(|it| self.session.unalias(it))
            }
            Err(_) => None,
        };
        let Some(named) = named else { return found };
        let Some((rule, target)) = self.session.policy.files.redirect(&named, ops, self.caller) else {
            return found;
        };
        self.record(
            Act::new(Subject::File, "redirect", FileTarget { path: &named, to: Some(&target) }),
            rule,
            None,
        );
        if ops.intersects(Ops::CREATE) {
            self.make_folders_above(&target)?;
        }
        self.resolve(libc::AT_FDCWD, &target, last)
    }

    fn make_folders_above(&self, path: &[u8]) -> Result<()> {
        for end in (1..path.len()).filter(|&end| path[end] == b'/') {
            let place = self.resolve(libc::AT_FDCWD, &path[..end], Last::Follow)?;
            if place.node.is_none() {
                self.judge(&place, Ops::MKDIR)?;
                let mode = Mode::from_raw_mode(0o777);
                match self.with_umask(|| fs::mkdirat(self.folder_of(&place), place.name.as_slice(), mode)) {
                    Err(Errno::EXIST) => {}
                    made => made?,
                }
            }
        }
        Ok(())
    }
}
