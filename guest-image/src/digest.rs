//! Cache keys.

use std::io::{self, Read, Write};

use sha2::{Digest, Sha256};

/// Part of every key. Raise it when the same inputs start to give different output.
const FORMAT: &str = "1";

/// The SHA-256 of everything a cache entry is made from. Bulk input goes in through [`Write`].
pub(crate) struct Key(Sha256);

impl Key {
    pub fn new(kind: &str) -> Key {
        Key(Sha256::new()).field(FORMAT).field(kind)
    }

    /// Adds one input, framed so that it cannot run into the next.
    pub fn field(mut self, bytes: impl AsRef<[u8]>) -> Key {
        self.0.update((bytes.as_ref().len() as u64).to_le_bytes());
        self.0.update(bytes);
        self
    }

    pub fn finish(self) -> String {
        format!("{:x}", self.0.finalize())
    }
}

impl Write for Key {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A reader or writer that adds whatever passes through it to a key.
pub(crate) struct Tap<'a, T>(pub T, pub &'a mut Key);

impl<T: Read> Read for Tap<'_, T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.write(&buffer[..count])
    }
}

impl<T: Write> Write for Tap<'_, T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.0.write(bytes)?;
        self.1.write(&bytes[..count])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
