//! Just enough protobuf for the messages of `Exec`. Field numbers are those of `sessions.proto`.

use alloc::vec::Vec;

#[derive(Default)]
pub struct Encoder(pub Vec<u8>);

impl Encoder {
    pub fn number(&mut self, field: u64, value: u64) -> &mut Self {
        self.varint(field << 3);
        self.varint(value);
        self
    }

    /// For bytes, strings and nested messages.
    pub fn bytes(&mut self, field: u64, value: &[u8]) -> &mut Self {
        self.varint(field << 3 | 2);
        self.varint(value.len() as u64);
        self.0.extend(value);
        self
    }

    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }
}

/// One field of a message. The half that its type does not have is empty.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Field<'a> {
    pub tag: u64,
    pub number: u64,
    pub bytes: &'a [u8],
}

/// The fields of `message`, up to the first that is malformed.
pub fn fields(mut message: &[u8]) -> impl Iterator<Item = Field<'_>> {
    core::iter::from_fn(move || {
        let key = varint(&mut message)?;
        let (number, length) = match key & 7 {
            0 => (varint(&mut message)?, 0),
            1 => (0, 8),
            2 => (0, varint(&mut message)?),
            5 => (0, 4),
            _ => return None,
        };
        Some(Field { tag: key >> 3, number, bytes: message.split_off(..usize::try_from(length).ok()?)? })
    })
}

/// The field with this tag, or its default.
pub fn field(message: &[u8], tag: u64) -> Field<'_> {
    fields(message).filter(|field| field.tag == tag).last().unwrap_or_default()
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_come_back_as_written() {
        let mut message = Encoder::default();
        message.number(1, u64::MAX).bytes(300, &[7; 200]);
        assert_eq!(field(&message.0, 1).number, u64::MAX);
        assert_eq!(field(&message.0, 300).bytes, [7; 200]);
        assert_eq!(field(&message.0[..100], 300), Field::default());
    }
}
