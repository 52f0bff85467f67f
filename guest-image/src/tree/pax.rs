//! pax extended headers: records of the form `LENGTH KEY=VALUE\n`, where VALUE is any bytes.

use std::collections::BTreeMap;
use std::io;
use std::str::FromStr;

use crate::error::invalid;

pub const XATTR_PREFIX: &[u8] = b"SCHILY.xattr.";

/// The records that apply to one archive member.
#[derive(Default)]
pub struct Records(BTreeMap<Vec<u8>, Vec<u8>>);

impl Records {
    /// Adds the records of one extended header.
    pub fn parse(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let (key, value, rest) = split_record(bytes).ok_or_else(|| invalid("malformed pax header"))?;
            self.set(key, value);
            bytes = rest;
        }
        Ok(())
    }

    pub fn set(&mut self, key: &[u8], value: &[u8]) {
        self.0.insert(key.to_vec(), value.to_vec());
    }

    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.0.get(key.as_bytes()).map(Vec::as_slice)
    }

    /// The whole part of a numeric record.
    pub fn number<T: FromStr>(&self, key: &str) -> io::Result<Option<T>> {
        let whole = |value: &[u8]| decimal(value.split(|&byte| byte == b'.').next()?);
        self.get(key).map(|value| whole(value).ok_or_else(|| invalid(format!("bad pax {key}")))).transpose()
    }

    /// The records whose keys start with `prefix`, less that prefix.
    pub fn with_prefix<'a>(&'a self, prefix: &'a [u8]) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        self.0.iter().filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?, value.as_slice())))
    }
}

/// Appends one record, whose length counts its own digits.
pub fn append(header: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    let rest = key.len() + value.len() + " =\n".len();
    let digits = |number: usize| number.ilog10() as usize + 1;
    header.extend(format!("{} ", rest + digits(rest + digits(rest))).bytes());
    header.extend([key, b"=", value, b"\n"].concat());
}

pub fn decimal<T: FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn split_record(bytes: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let space = bytes.iter().position(|&byte| byte == b' ')?;
    let (record, rest) = bytes.split_at_checked(decimal(&bytes[..space])?)?;
    let body = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = body.iter().position(|&byte| byte == b'=')?;
    Some((&body[..equals], &body[equals + 1..], rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_round_trip_where_the_length_gains_a_digit() {
        for len in 0..1100 {
            let (mut header, mut records) = (Vec::new(), Records::default());
            append(&mut header, b"k", &vec![b'\n'; len]);
            records.parse(&header).unwrap();
            assert_eq!(records.get("k").unwrap(), vec![b'\n'; len]);
        }
    }

    #[test]
    fn malformed_records_are_refused() {
        for header in ["0 a=b\n", "1 a=b\n", "5 a=b\n", "7 a=b\n", "6 abc\n", "x a=b\n", "6", "-6 a=b\n"] {
            assert!(Records::default().parse(header.as_bytes()).is_err(), "{header:?}");
        }
    }
}
