//! The lines of a `mountinfo` file. Its paths need not be UTF-8.

#[derive(Clone, PartialEq, Eq)]
pub struct MountLine {
    pub id: u64,
    /// The folder of the file system that is mounted.
    pub root: Vec<u8>,
    pub point: Vec<u8>,
    pub kind: Vec<u8>,
    /// Those of the file system.
    pub options: Vec<u8>,
}

fn unescape(field: &[u8]) -> Vec<u8> {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut text = pieces.next().unwrap_or_default().to_vec();
    for (octal, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        text.push(octal.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        text.extend(rest);
    }
    text
}

/// `None` stands for a line that is malformed.
pub fn lines(table: &[u8]) -> impl DoubleEndedIterator<Item = Option<MountLine>> {
    table.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()).map(|line| {
        let mut fields = line.split(|&byte| byte == b' ');
        let id = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
        let (root, point) = (unescape(fields.nth(2)?), unescape(fields.next()?));
        let mut rest = fields.skip_while(|field| field != b"-");
        Some(MountLine { id, root, point, kind: rest.nth(1)?.to_vec(), options: rest.nth(1)?.to_vec() })
    })
}
