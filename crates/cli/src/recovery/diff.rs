//! Showing changes, as a list or as a diff in git's format.

use std::fmt::Write as _;
use std::io::{IsTerminal, Write};
use std::time::Duration;

use agentsh_base::text::printable_name;
use agentsh_quarantine::{Change, NodeKind, Side};
use anyhow::Result;

const LARGEST_SHOWN: u64 = 16 << 20;
/// After this long on one file, the diff is still right but may not be the shortest.
const PATIENCE: Duration = Duration::from_secs(2);

/// The path, with a slash if it is a folder.
pub fn name(change: &Change) -> String {
    let is_folder = change.after.or(change.before).is_some_and(|side| side.kind == NodeKind::Folder);
    let path = if change.path.is_empty() { b"." } else { &change.path[..] };
    printable_name(path) + if is_folder { "/" } else { "" }
}

pub fn list(changes: &[Change]) -> Result<()> {
    super::print_lines(changes.iter().map(|change| {
        let status = match (change.before, change.after) {
            (None, _) => "added",
            (_, None) => "deleted",
            _ => "modified",
        };
        format!("{status}\t{}", name(change))
    }))
}

pub fn show(
    changes: &[Change],
    contents: impl Fn(&Change) -> agentsh_quarantine::Result<[Vec<u8>; 2]>,
) -> Result<()> {
    let is_terminal = std::io::stdout().is_terminal();
    let mut out = std::io::BufWriter::new(std::io::stdout().lock());
    for change in changes {
        let is_large = [change.before, change.after].iter().flatten().any(|side| side.size > LARGEST_SHOWN);
        let contents = (!is_large).then(|| contents(change)).transpose()?;
        let [old, new] = [0, 1].map(|side| contents.as_ref().map(|both| &both[side][..]));
        let text = match (change.before, change.after) {
            (Some(before), Some(after)) if before.kind != after.kind => {
                section(&change.path, Some(before), None, old.zip(Some(&[][..])))?
                    + &section(&change.path, None, Some(after), Some(&[][..]).zip(new))?
            }
            (before, after) => section(&change.path, before, after, old.zip(new))?,
        };
        out.write_all(if is_terminal { replace_active(&text) } else { text }.as_bytes())?;
    }
    Ok(out.flush()?)
}

/// A file's content must not be able to redraw the screen of the person who reviews it.
fn replace_active(text: &str) -> String {
    let line =
        |line: &str| line.split('\t').map(agentsh_base::text::printable).collect::<Vec<_>>().join("\t");
    text.split('\n').map(line).collect::<Vec<_>>().join("\n")
}

/// A name as git writes it: in quotes, with octal escapes, unless it is harmless.
fn quoted(prefix: &str, path: &[u8]) -> Result<String> {
    let plain = printable_name(path);
    if plain.as_bytes() == path && !path.contains(&b'"') {
        return Ok(format!("{prefix}{plain}"));
    }
    let mut text = format!("\"{prefix}");
    for &byte in path {
        match byte {
            b'"' | b'\\' => write!(text, "\\{}", char::from(byte))?,
            b' '..=b'~' => text.push(byte.into()),
            _ => write!(text, "\\{byte:03o}")?,
        }
    }
    Ok(text + "\"")
}

fn as_text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))
}

/// One path, whose sides are of one kind. `contents` is `None` for a file that is too large.
fn section(
    path: &[u8],
    before: Option<Side>,
    after: Option<Side>,
    contents: Option<(&[u8], &[u8])>,
) -> Result<String> {
    let path = if path.is_empty() { b"." } else { path };
    let noun = match after.or(before).map(|side| side.kind) {
        Some(NodeKind::File | NodeKind::Symlink) | None => None,
        Some(NodeKind::Folder) => Some("folder"),
        Some(NodeKind::Fifo) => Some("FIFO"),
        Some(NodeKind::Socket) => Some("socket"),
        Some(NodeKind::CharDevice | NodeKind::BlockDevice) => Some("device"),
    };
    // Git's format has no place for these, and patch tools pass over such a line.
    if let Some(noun) = noun {
        let path = printable_name(path);
        return Ok(match (before, after) {
            (Some(old), Some(new)) => {
                format!("Changed {noun} {path} (mode {:o} to {:o})\n", old.mode, new.mode)
            }
            (None, Some(new)) => format!("New {noun} {path} (mode {:o})\n", new.mode),
            _ => format!("Deleted {noun} {path}\n"),
        });
    }
    let mode = |side: Side| if side.kind == NodeKind::Symlink { 0o120_000 } else { 0o100_000 | side.mode };
    let (old_name, new_name) = (quoted("a/", path)?, quoted("b/", path)?);
    let mut text = format!("diff --git {old_name} {new_name}\n");
    match (before.map(mode), after.map(mode)) {
        (None, Some(new)) => writeln!(text, "new file mode {new:o}")?,
        (Some(old), None) => writeln!(text, "deleted file mode {old:o}")?,
        (Some(old), Some(new)) if old != new => writeln!(text, "old mode {old:o}\nnew mode {new:o}")?,
        _ if contents.is_some_and(|(old, new)| old == new) => {
            return Ok(format!("Changed the owner, links or attributes of {}\n", printable_name(path)));
        }
        // Git cannot parse a header that nothing of its own follows.
        _ if contents.is_none_or(|(old, new)| as_text(old).and(as_text(new)).is_none()) => text.clear(),
        _ => {}
    }
    let [old_name, new_name] = [(before, old_name), (after, new_name)]
        .map(|(side, name)| side.map_or("/dev/null".to_owned(), |_| name));

    match contents.map(|(old, new)| (old == new, as_text(old).zip(as_text(new)))) {
        Some((true, _)) => {}
        Some((false, Some((old, new)))) => {
            let end = if path.contains(&b' ') { "\t" } else { "" };
            writeln!(text, "--- {old_name}{end}\n+++ {new_name}{end}")?;
            hunks(&mut text, old, new)?;
        }
        Some((false, None)) => writeln!(text, "Binary files {old_name} and {new_name} differ")?,
        None => writeln!(text, "Files {old_name} and {new_name} are too large to compare here")?,
    }
    Ok(text)
}

/// Only a line feed ends a line. `similar` would end one at a carriage return too, and what
/// follows it could then pass for a line of the diff.
fn hunks(text: &mut String, old: &str, new: &str) -> Result<()> {
    let [old, new] = [old, new].map(|text| text.split_inclusive('\n').collect::<Vec<_>>());
    let diff = similar::TextDiff::configure().timeout(PATIENCE).diff_slices(&old, &new);
    for hunk in diff.unified_diff().iter_hunks() {
        writeln!(text, "{}", hunk.header())?;
        for change in hunk.iter_changes() {
            let end = if change.value().ends_with('\n') { "" } else { "\n\\ No newline at end of file\n" };
            write!(text, "{}{}{end}", change.tag(), change.value())?;
        }
    }
    Ok(())
}
