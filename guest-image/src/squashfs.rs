//! Turning a tar stream into a squashfs image.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use crate::error::{Context, Result};
use crate::process;
use crate::tools::MKSQUASHFS;

/// Builds `image` from what `write_tar` writes, which must come from [`crate::tree::Tree::write_tar`]:
/// mksquashfs mishandles much that is legal in a tar archive.
pub(crate) fn build(image: &Path, write_tar: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut command = Command::new(MKSQUASHFS.find()?);
    command.arg("-").arg(image).args(["-tar", "-noappend", "-exit-on-error", "-quiet", "-no-progress"]);
    // Guests are often emulated, so decompressing would be slow, and the host shares one cached copy.
    command.args(["-noI", "-noD", "-noF", "-noX", "-no-fragments"]);
    command.args(["-root-mode", "755", "-root-uid", "0", "-root-gid", "0", "-root-time", "0"]);
    // The default is a quarter of the host's RAM.
    command.args(["-mem", "128M", "-mkfs-time", "0"]);
    // It would clamp file times, which Python's .pyc files record.
    command.env_remove("SOURCE_DATE_EPOCH");
    command.stdin(Stdio::piped()).stdout(Stdio::null());

    process::run(MKSQUASHFS.name, &mut command, &|_| {}, |child| {
        let mut input = BufWriter::with_capacity(1 << 17, child.stdin.take().expect("stdin was piped"));
        write_tar(&mut input)?;
        input.flush()
    })?
    .context("build", image)
}
