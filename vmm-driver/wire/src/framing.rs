//! Self-synchronising frames.
//!
//! A snapshot of a serial port can hold half a frame in either direction, so a length prefix would
//! swallow the start of the next connection. Frames are instead marked with an escape byte that
//! never occurs in UTF-8, and a start mark discards whatever came before it.

use crate::LinkError;

const ESCAPE: u8 = 0xf5;
const LITERAL: u8 = 0;
const START: u8 = 1;
const END: u8 = 2;

/// Appends `body` to `out` as one frame.
pub(crate) fn frame(mut body: &[u8], out: &mut Vec<u8>) {
    out.reserve(body.len() + body.len() / 128 + 4);
    out.extend_from_slice(&[ESCAPE, START]);
    while let Some(at) = memchr::memchr(ESCAPE, body) {
        out.extend_from_slice(&body[..=at]);
        out.push(LITERAL);
        body = &body[at + 1..];
    }
    out.extend_from_slice(body);
    out.extend_from_slice(&[ESCAPE, END]);
}

/// Collects frames from a byte stream, holding at most `limit` bytes.
#[derive(Debug)]
pub(crate) struct Deframer {
    limit: usize,
    body: Option<Vec<u8>>,
    escaped: bool,
}

impl Deframer {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, body: None, escaped: false }
    }

    /// Consumes `input` up to the end of the next whole frame, or all of it if there is none.
    pub(crate) fn next(&mut self, input: &mut &[u8]) -> Result<Option<Vec<u8>>, LinkError> {
        while let Some((&first, rest)) = input.split_first() {
            if !self.escaped {
                let run = memchr::memchr(ESCAPE, input);
                self.keep(&input[..run.unwrap_or(input.len())])?;
                *input = run.map_or(&[], |at| &input[at + 1..]);
                self.escaped = run.is_some();
                continue;
            }
            *input = rest;
            self.escaped = first == ESCAPE;
            match first {
                LITERAL => self.keep(&[ESCAPE])?,
                START => self.body = Some(Vec::new()),
                END if self.body.is_some() => return Ok(self.body.take()),
                _ => self.body = None,
            }
        }
        Ok(None)
    }

    fn keep(&mut self, bytes: &[u8]) -> Result<(), LinkError> {
        let Some(body) = &mut self.body else { return Ok(()) };
        if body.len() + bytes.len() > self.limit {
            self.body = None;
            return Err(LinkError::Oversized { limit: self.limit });
        }
        body.extend_from_slice(bytes);
        Ok(())
    }
}
