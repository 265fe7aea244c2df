//! Our own files.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// After a crash, `file` holds the old content or the new.
pub fn replace(file: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
    draft.write_all(content)?;
    draft.as_file().set_permissions(PermissionsExt::from_mode(mode))?;
    draft.as_file().sync_all()?;
    // It is closed first, since a program that is open for writing cannot start.
    Ok(draft.into_temp_path().persist(file)?)
}

/// Where our binary is, also after an upgrade has put another file there.
pub fn own_program() -> io::Result<Vec<u8>> {
    let own = crate::path::bytes(&std::env::current_exe()?);
    Ok(own.strip_suffix(b" (deleted)").unwrap_or(&own).to_vec())
}
