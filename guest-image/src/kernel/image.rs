//! The two forms of an x86-64 kernel: the ELF vmlinux, and the bzImage that carries it compressed.

use std::borrow::Cow;
use std::fs;
use std::io;
use std::path::Path;

use elf::ElfBytes;
use elf::abi::{ELFMAGIC, EM_X86_64, ET_EXEC};
use elf::endian::LittleEndian;

use crate::compression;
use crate::error::{Context, Error, Result, invalid};

/// Enough for a kernel with debugging information.
const MAX_SIZE: u64 = 2 << 30;

// Offsets in a bzImage, from the kernel's x86 boot protocol.
const SETUP_SECTORS: usize = 0x1f1;
const SIGNATURE: usize = 0x202;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let metadata = fs::metadata(path).context("read the kernel", path)?;
    if !metadata.is_file() || metadata.len() > MAX_SIZE {
        let reason = "it is not a regular file of at most 2 GiB".into();
        return Err(Error::BadKernel { path: path.to_owned(), reason });
    }
    fs::read(path).context("read the kernel", path)
}

/// The ELF image that `file` is or carries.
pub fn vmlinux(file: &[u8]) -> io::Result<Cow<'_, [u8]>> {
    let image = if file.starts_with(&ELFMAGIC) {
        Cow::Borrowed(file)
    } else if file.get(SIGNATURE..SIGNATURE + 4) == Some(b"HdrS") {
        let payload = payload(file).ok_or_else(|| invalid("the bzImage is truncated"))?;
        let image = compression::decode_all(payload, MAX_SIZE)
            .map_err(|error| invalid(format!("its payload does not decompress ({error})")))?;
        if !image.starts_with(&ELFMAGIC) {
            return Err(invalid("its payload is not compressed with zstd, xz, gzip or lz4"));
        }
        Cow::Owned(image)
    } else {
        return Err(invalid("its format is unknown"));
    };

    let damaged = |_| invalid("the ELF file is truncated or damaged");
    let elf = ElfBytes::<LittleEndian>::minimal_parse(&image).map_err(damaged)?;
    if (elf.ehdr.e_machine, elf.ehdr.e_type) != (EM_X86_64, ET_EXEC) {
        return Err(invalid("it is an ELF file of another kind"));
    }
    for segment in elf.segments().into_iter().flatten() {
        elf.segment_data(&segment).map_err(damaged)?;
    }
    Ok(image)
}

fn payload(file: &[u8]) -> Option<&[u8]> {
    let word = |at: usize| Some(u32::from_le_bytes(*file.get(at..)?.first_chunk()?) as usize);
    let setup_sectors = match *file.get(SETUP_SECTORS)? {
        0 => 4,
        sectors => usize::from(sectors),
    };
    let payload =
        file.get((setup_sectors + 1) * 512 + word(PAYLOAD_OFFSET)?..)?.get(..word(PAYLOAD_LENGTH)?)?;
    // The last word is the unpacked size, which only in gzip belongs to the compressed stream.
    if payload.starts_with(compression::GZIP_MAGIC) {
        Some(payload)
    } else {
        payload.get(..payload.len().checked_sub(4)?)
    }
}

/// The release, from the banner `Linux version RELEASE (builder) ...`.
pub fn release(vmlinux: &[u8]) -> io::Result<String> {
    const BANNER: &[u8] = b"Linux version ";
    let allowed = |byte: &&u8| byte.is_ascii_alphanumeric() || b".-_+~".contains(byte);
    (0..vmlinux.len())
        .filter_map(|at| vmlinux[at..].strip_prefix(BANNER))
        .filter(|rest| rest.first().is_some_and(u8::is_ascii_digit))
        .map(|rest| rest.iter().take(64).take_while(allowed).map(|&byte| char::from(byte)).collect())
        .next()
        .ok_or_else(|| invalid("it has no Linux version banner"))
}
