//! Sizes as people write them.

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a size such as 500MB or 5GiB")]
pub struct SizeError(String);

/// A size such as `4096`, `500MB` or `1.5 GiB`, in bytes.
pub fn parse_size(text: &str) -> Result<u64, SizeError> {
    let trimmed = text.trim();
    let (number, unit) = trimmed.split_at(trimmed.find(char::is_alphabetic).unwrap_or(trimmed.len()));
    let unit = unit.to_ascii_lowercase();
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    let power = |prefix| ["k", "m", "g", "t"].iter().zip(1..).find(|(known, _)| **known == prefix);
    let scale = match unit.strip_suffix('i') {
        _ if unit.is_empty() => Some(1.0),
        Some(prefix) => power(prefix).map(|(_, power)| 1024_f64.powi(power)),
        None => power(unit).map(|(_, power)| 1000_f64.powi(power)),
    };
    let size = number.trim().parse::<f64>().ok().zip(scale).map(|(number, scale)| number * scale);
    size.filter(|size| (0.0..u64::MAX as f64).contains(size))
        .map(|size| size.round() as u64)
        .ok_or_else(|| SizeError(text.to_owned()))
}
