//! A layer's index: which pages it records, and the hash of each chunk of those it stores.

use crate::extent::{Extent, Source};
use crate::manifest::Region;
use crate::{CHUNK_PAGES, Digest, PAGE_SIZE, to_usize};

/// The first page, the number of pages and the kind, each a little-endian `u32`.
const EXTENT_BYTES: usize = 12;
const HASH_BYTES: usize = 32;
const KIND_ZERO: u32 = 0;
const KIND_DATA: u32 = 1;

#[derive(Default)]
pub(crate) struct Index {
    pub extents: Vec<Extent>,
    pub chunks: Vec<Digest>,
}

impl Index {
    pub fn encoded_len(region: &Region) -> u64 {
        let chunks = u64::from(region.pages).div_ceil(CHUNK_PAGES as u64);
        u64::from(region.extents) * EXTENT_BYTES as u64 + chunks * HASH_BYTES as u64
    }

    /// Records one page, which must lie above all the others.
    pub fn push(&mut self, page: u32, source: Option<Source>) {
        match self.extents.last_mut() {
            Some(last) if last.end == page && last.source.is_some() == source.is_some() => last.end += 1,
            _ => self.extents.push(Extent { start: page, end: page + 1, source }),
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes =
            Vec::with_capacity(self.extents.len() * EXTENT_BYTES + self.chunks.len() * HASH_BYTES);
        for extent in &self.extents {
            let kind = if extent.source.is_some() { KIND_DATA } else { KIND_ZERO };
            bytes
                .extend([extent.start, extent.end - extent.start, kind].map(u32::to_le_bytes).as_flattened());
        }
        for chunk in &self.chunks {
            bytes.extend(chunk.0);
        }
        bytes
    }

    /// Parses the [`encoded_len`](Self::encoded_len) bytes of the index of a layer at `depth`.
    pub fn decode(bytes: &[u8], region: &Region, depth: u32) -> Result<Self, &'static str> {
        if Digest::of(bytes) != region.index {
            return Err("its index does not match its hash");
        }
        let (records, hashes) = bytes.split_at(to_usize(region.extents.into()) * EXTENT_BYTES);
        let mut extents = Vec::with_capacity(records.len() / EXTENT_BYTES);
        let (mut floor, mut slot) = (0, 0);
        for record in records.as_chunks::<4>().0.as_chunks::<3>().0 {
            let [start, count, kind] = record.map(u32::from_le_bytes);
            let end = start
                .checked_add(count)
                .filter(|&end| count > 0 && start >= floor && u64::from(end) <= region.bytes / PAGE_SIZE)
                .ok_or("its index has an extent that is empty, out of order or outside memory")?;
            let source = match kind {
                KIND_ZERO => None,
                KIND_DATA => Some(Source { depth, slot }),
                _ => return Err("its index has an extent of an unknown kind"),
            };
            extents.push(Extent { start, end, source });
            slot += source.map_or(0, |_| count);
            floor = end;
        }
        if slot != region.pages {
            return Err("its index and its manifest disagree on the number of pages");
        }
        Ok(Self { extents, chunks: hashes.as_chunks().0.iter().copied().map(Digest).collect() })
    }
}
