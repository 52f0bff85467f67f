//! The initramfs: the agent as `/init`, a console, and the modules it loads.

use std::fs;
use std::io;
use std::path::PathBuf;

use crate::cache::{Cache, INITRAMFS};
use crate::digest::Key;
use crate::error::{Context, Result, invalid};
use crate::kernel::Kernel;

const DIRECTORY: u32 = 0o040_000;
const CHAR_DEVICE: u32 = 0o020_000;
const FILE: u32 = 0o100_000;
const NO_DEVICE: [u32; 2] = [0, 0];
const CONSOLE: [u32; 2] = [5, 1];

impl Cache {
    /// An uncompressed newc cpio archive of `/init` (the `agent`), `/dev/console` and
    /// `/modules/NN-name.ko`, numbered in load order. Equal inputs give equal bytes.
    pub fn initramfs(&self, kernel: &Kernel, agent: &[u8]) -> Result<PathBuf> {
        let mut modules = Vec::new();
        for (index, module) in kernel.modules.iter().enumerate() {
            modules.push((format!("modules/{index:02}-{}.ko", module.name), module.read()?));
        }
        let archive = archive(agent, &modules).context("build an initramfs for", &kernel.image)?;
        let name = format!("{}.cpio", Key::new("initramfs").field(&archive).finish());
        self.entry(INITRAMFS, &name, &|_| {}, |_, path| fs::write(path, &archive).context("write", path))
    }
}

fn archive(agent: &[u8], modules: &[(String, Vec<u8>)]) -> io::Result<Vec<u8>> {
    let mut cpio = Cpio::default();
    cpio.add("dev", DIRECTORY | 0o755, NO_DEVICE, &[])?;
    cpio.add("dev/console", CHAR_DEVICE | 0o600, CONSOLE, &[])?;
    cpio.add("init", FILE | 0o755, NO_DEVICE, agent)?;
    cpio.add("modules", DIRECTORY | 0o755, NO_DEVICE, &[])?;
    for (name, bytes) in modules {
        cpio.add(name, FILE | 0o644, NO_DEVICE, bytes)?;
    }
    cpio.add("TRAILER!!!", 0, NO_DEVICE, &[])?;
    Ok(cpio.bytes)
}

#[derive(Default)]
struct Cpio {
    bytes: Vec<u8>,
    inode: u32,
}

impl Cpio {
    fn add(&mut self, name: &str, mode: u32, [major, minor]: [u32; 2], data: &[u8]) -> io::Result<()> {
        let length = |len: usize| u32::try_from(len).map_err(|_| invalid(format!("{name} is too large")));
        let (size, name_size) = (length(data.len())?, length(name.len() + 1)?);
        let (owner, links, mtime, unused) = (0, 1, 0, 0);
        self.inode += 1;
        self.bytes.extend(b"070701");
        for field in [
            self.inode, mode, owner, owner, links, mtime, size, unused, unused, major, minor, name_size,
            unused,
        ] {
            self.bytes.extend(format!("{field:08x}").bytes());
        }
        for part in [format!("{name}\0").as_bytes(), data] {
            self.bytes.extend(part);
            self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        }
        Ok(())
    }
}
