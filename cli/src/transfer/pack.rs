//! `forkd pack` and `forkd unpack`: a tar archive, compressed with zstd.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, IsTerminal, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use forkd_fs::units::format_size;
use forkd_store::{Name, Store};

use super::contents::Contents;
use crate::client::Tree;
use crate::progress::Transfer;

const DESCRIPTION: &str = "snapshot.json";
const LARGEST_DESCRIPTION: u64 = 4 << 20;
/// What may follow the last part: the archive's end, and its padding.
const LARGEST_TRAILER: u64 = 1 << 20;
pub(super) const BUFFER: usize = 256 << 10;

pub(super) fn compressor<W: Write>(output: W) -> io::Result<zstd::Encoder<'static, W>> {
    let mut encoder = zstd::Encoder::new(output, zstd::DEFAULT_COMPRESSION_LEVEL)?;
    encoder.include_checksum(true).map(|()| encoder)
}

pub fn pack(tree: &Tree, tag: &str, file: &Path) -> Result<()> {
    let store = Store::open(&tree.status.store)?;
    let (contents, _chain) = Contents::of(tree, &store, tag)?;
    if file == Path::new("-") {
        ensure!(!io::stdout().is_terminal(), "a pack is not for a terminal; redirect it, or name a file");
        return write(&store, &contents, io::stdout().lock());
    }
    ensure!(
        !file.exists() || file.is_file(),
        "{file:?} is not a regular file; to write a pipe or a device, use - and redirect"
    );
    let dir = file.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let staged = tempfile::Builder::new()
        .prefix(".forkd-pack-")
        .tempfile_in(dir)
        .with_context(|| format!("cannot write in {dir:?}"))?;
    write(&store, &contents, staged.as_file())?;
    let bytes = staged.persist(file).with_context(|| format!("cannot write {file:?}"))?.metadata()?.len();
    eprintln!("Packed {tag} into {} ({})", file.display(), format_size(bytes));
    Ok(())
}

fn write(store: &Store, contents: &Contents, output: impl Write) -> Result<()> {
    let progress = Transfer::new("Packing", contents.bytes());
    let mut archive = tar::Builder::new(BufWriter::with_capacity(BUFFER, compressor(output)?));
    let mut append = |name: &str, size: u64, source: &mut dyn Read| {
        let mut header = tar::Header::new_ustar();
        header.set_size(size);
        header.set_mode(0o600);
        archive.append_data(&mut header, name, source).context("cannot write the pack")
    };
    std::thread::scope(|scope| {
        let verified = scope.spawn(|| contents.parts.iter().try_for_each(|part| part.verify(store)));
        let description = contents.encode();
        append(DESCRIPTION, description.len() as u64, &mut &description[..])?;
        for part in &contents.parts {
            let file = BufReader::with_capacity(BUFFER, progress.count(File::open(part.path(store))?));
            append(&part.name(), part.bytes, &mut file.take(part.bytes))?;
        }
        verified.join().map_err(|_| anyhow!("the check of the snapshot failed"))?
    })?;
    let finish = || archive.into_inner()?.into_inner()?.finish()?.flush();
    finish().context("cannot write the pack")
}

pub fn unpack(tree: &Tree, file: &Path, tag: Option<Name>) -> Result<()> {
    let input: Box<dyn Read + Send> = match file == Path::new("-") {
        true => Box::new(io::stdin()),
        false => Box::new(File::open(file).with_context(|| format!("cannot read {file:?}"))?),
    };
    read(tree, ahead(zstd::Decoder::new(input)?), tag).with_context(|| format!("cannot unpack {file:?}"))
}

fn read(tree: &Tree, input: impl Read, tag: Option<Name>) -> Result<()> {
    let store = Store::open(&tree.status.store)?;
    let unsound = |error: io::Error| {
        anyhow!("it is no pack, or is damaged or truncated: {}", forkd_fs::one_line(&error.to_string()))
    };
    let mut archive = tar::Archive::new(input);
    // Raw, since the crate would hold an extension header of any size. No name here is used as a path.
    let mut entries = archive.entries().map_err(unsound)?.raw(true);
    let mut next = |name: &str| {
        let entry = entries
            .next()
            .with_context(|| format!("it is truncated: {name} is missing"))?
            .map_err(unsound)?;
        let found = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        ensure!(
            found == name && entry.header().entry_type().is_file(),
            "it has {found:?} where the file {name} should be"
        );
        Ok(entry)
    };
    let mut description = Vec::new();
    next(DESCRIPTION)?.take(LARGEST_DESCRIPTION).read_to_end(&mut description).map_err(unsound)?;
    let contents = Contents::accept(&description, tree, tag)?;
    let mut import = store.begin_import();
    let Some(wanted) = contents.wanted(&store, &mut import)? else {
        contents.announce(tree, "Already here:");
        return Ok(());
    };

    let progress = Transfer::new("Unpacking", contents.bytes());
    for part in &contents.parts {
        let entry = next(&part.name())?;
        ensure!(
            entry.size() == part.bytes,
            "{} has {} bytes, and should have {}",
            part.name(),
            entry.size(),
            part.bytes
        );
        if wanted.contains(part) {
            part.add(&mut import, &mut progress.count(entry))?;
        } else {
            // It is passed over, so its claimed size must be the one that the store's copy has.
            ensure!(part.path(&store).metadata()?.len() == part.bytes, "{} has the wrong size", part.name());
            io::copy(&mut progress.count(entry), &mut io::sink()).map_err(unsound)?;
        }
    }
    let trailer =
        io::copy(&mut archive.into_inner().take(LARGEST_TRAILER), &mut io::sink()).map_err(unsound)?;
    ensure!(trailer < LARGEST_TRAILER, "it goes on after its last part");
    drop(progress);
    contents.finish(tree, &store, import)
}

/// Reads `source` on another thread, a little ahead of the result's reader.
fn ahead(mut source: impl Read + Send + 'static) -> impl Read {
    struct Ahead(std::sync::mpsc::Receiver<io::Result<Vec<u8>>>, io::Cursor<Vec<u8>>);

    impl Read for Ahead {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            if self.1.position() == self.1.get_ref().len() as u64 {
                self.1 = io::Cursor::new(self.0.recv().unwrap_or(Ok(Vec::new()))?);
            }
            self.1.read(buffer)
        }
    }

    let (sender, pieces) = std::sync::mpsc::sync_channel(8);
    std::thread::spawn(move || {
        loop {
            let mut piece = Vec::with_capacity(BUFFER);
            let read = source.by_ref().take(BUFFER as u64).read_to_end(&mut piece);
            let more = matches!(read, Ok(1..));
            if sender.send(read.map(|_| piece)).is_err() || !more {
                return;
            }
        }
    });
    Ahead(pieces, io::Cursor::default())
}
