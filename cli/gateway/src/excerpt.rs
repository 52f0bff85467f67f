//! Output of any length, kept in bounded memory and cut only between characters.

use std::collections::VecDeque;

/// The start and the end of a stream.
pub(crate) struct Excerpt {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    head_room: usize,
    tail_room: usize,
    total: u64,
}

impl Excerpt {
    pub(crate) fn new(head_room: usize, tail_room: usize) -> Self {
        Self { head: Vec::new(), tail: VecDeque::new(), head_room, tail_room, total: 0 }
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        let (first, rest) = bytes.split_at(bytes.len().min(self.head_room - self.head.len()));
        self.head.extend(first);
        self.tail.extend(&rest[rest.len().saturating_sub(self.tail_room)..]);
        self.tail.drain(..self.tail.len().saturating_sub(self.tail_room));
    }

    pub(crate) fn kept(&self) -> usize {
        self.head.len() + self.tail.len()
    }

    pub(crate) fn is_cut(&self) -> bool {
        self.total > self.kept() as u64
    }

    /// Keeps no more than `room` bytes of a stream that has ended, half from each end.
    pub(crate) fn narrow(&mut self, room: usize) {
        if self.kept() > room {
            let inner = self.head.split_off(self.head.len().min(room / 2));
            if self.total == (self.kept() + inner.len()) as u64 {
                self.tail = inner.into_iter().chain(self.tail.drain(..)).collect();
            }
            self.tail.drain(..self.tail.len().saturating_sub(room - self.head.len()));
        }
    }

    pub(crate) fn head(&self) -> &[u8] {
        &self.head
    }

    /// All of it as text, with a line in place of what was left out.
    pub(crate) fn into_text(mut self) -> String {
        if !self.is_cut() {
            self.head.extend(self.tail);
            return String::from_utf8_lossy(&self.head).into_owned();
        }
        let (head, tail) = (whole_characters(&self.head), self.tail.make_contiguous());
        let tail = &tail[tail.iter().take(3).take_while(|byte| **byte & 0xc0 == 0x80).count()..];
        let (missing, total) = (self.total - (head.len() + tail.len()) as u64, self.total);
        let (head, tail) = (String::from_utf8_lossy(head), String::from_utf8_lossy(tail));
        format!("{head}\n[cut: {missing} of {total} bytes are left out here]\n{tail}")
    }
}

/// `bytes`, less a UTF-8 character at the end that has only begun.
pub(crate) fn whole_characters(bytes: &[u8]) -> &[u8] {
    let has_only_begun = |start: &usize| {
        str::from_utf8(&bytes[*start..])
            .is_err_and(|flaw| flaw.valid_up_to() == 0 && flaw.error_len().is_none())
    };
    &bytes[..(bytes.len().saturating_sub(3)..bytes.len()).find(has_only_begun).unwrap_or(bytes.len())]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(text: &str, piece: usize) -> String {
        let mut excerpt = Excerpt::new(4, 4);
        text.as_bytes().chunks(piece).for_each(|bytes| excerpt.push(bytes));
        excerpt.into_text()
    }

    #[test]
    fn a_cut_is_counted_and_splits_no_character() {
        for piece in [1, 3, 100] {
            assert_eq!(shown("abc€de", piece), "abc€de");
            assert_eq!(shown("abcdefghi", piece), "abcd\n[cut: 1 of 9 bytes are left out here]\nfghi");
            assert_eq!(shown("€€€€", piece), "€\n[cut: 6 of 12 bytes are left out here]\n€");
        }
    }

    #[test]
    fn narrowing_keeps_both_ends() {
        for (text, expected) in [("abcde", "ab\n[cut: 1 of 5"), ("abcdefghide", "ab\n[cut: 7 of 11")] {
            let mut excerpt = Excerpt::new(4, 4);
            excerpt.push(text.as_bytes());
            excerpt.narrow(4);
            assert_eq!(excerpt.into_text(), format!("{expected} bytes are left out here]\nde"));
        }
    }

    #[test]
    fn only_a_character_that_could_still_be_finished_is_held_back() {
        assert_eq!(whole_characters(b"a\xf0\x9f\x98"), b"a");
        assert_eq!(whole_characters(b"a\xff"), b"a\xff");
        assert_eq!(whole_characters("é".as_bytes()), "é".as_bytes());
    }
}
