//! Kernels and roots made from Debian's signed packages.

mod mmdebstrap;

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::cache::{Cache, KERNELS};
use crate::digest::Key;
use crate::error::{Error, Result};
use crate::kernel::{self, Kernel};
use crate::root::{read_archive, spool};
use crate::tree::Tree;
use crate::{Progress, squashfs};
use mmdebstrap::Bootstrap;

const KERNEL_SUITE: &str = "trixie";
const ROOT_SUITE: &str = "bookworm";

/// Unpacks the package that the kernel metapackage points at. Installing it would also fetch
/// everything that builds an initramfs.
const FETCH_KERNEL: &str = r#"--setup-hook=set -e
export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
cd "$1"
apt-get -qq update --error-on=any
apt-get -qq download $(apt-cache depends linux-image-cloud-amd64 | sed -n 's/^ *Depends: \(linux-image-\)/\1/p')
dpkg-deb --extract linux-image-*.deb .
rm linux-image-*.deb"#;

const ROOT_OPTIONS: [&str; 9] = [
    "--variant=apt",
    // Otherwise apt takes an unknown name that has a `.` or `+` for a regular expression.
    "--aptopt=APT::Cmd::Pattern-Only \"true\"",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-include=/usr/share/doc/*/copyright",
    "--dpkgopt=path-exclude=/usr/share/info/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*/LC_MESSAGES/*",
    "--dpkgopt=path-exclude=/usr/share/man/*",
    // Some packages fail to install without these directories.
    "--dpkgopt=path-include=/usr/share/man/man[1-9]",
    "--dpkgopt=path-include=/usr/share/man",
];

/// mmdebstrap copies the first two from the host.
const NEUTRAL_FILES: [(&str, &str); 3] = [
    ("etc/hostname", "forkd\n"),
    ("etc/resolv.conf", ""),
    ("etc/hosts", "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"),
];

impl Cache {
    /// Debian 13's cloud kernel, as it was when this cache first fetched it.
    pub fn debian_kernel(&self, progress: Progress) -> Result<Kernel> {
        let no_packages = BTreeSet::new();
        let bootstrap = Bootstrap::new(KERNEL_SUITE, &["--variant=extract", FETCH_KERNEL], &no_packages)?;
        let key = bootstrap.key(Key::new("debian kernel")).finish();
        let entry = self.entry(KERNELS, &key, progress, |work, entry| {
            progress("downloading Debian's kernel");
            bootstrap.run(&|_| {}, |tar| unpack_files(tar, work))?;
            progress("unpacking the kernel");
            kernel::store_package(work, entry)
        })?;
        Kernel::open(&entry, [entry.as_path()])
    }

    /// A squashfs image of a minimal Debian 12, with apt and `packages`.
    pub fn debian_root(&self, packages: &[String], progress: Progress) -> Result<PathBuf> {
        let names = packages.iter().map(|name| package_name(name)).collect::<Result<BTreeSet<_>>>()?;
        let bootstrap = Bootstrap::new(ROOT_SUITE, &ROOT_OPTIONS, &names)?;
        self.root(&bootstrap.key(Key::new("debian root")).finish(), progress, |work, image| {
            progress("fetching Debian's package lists");
            let spool = spool(work)?;
            let tree = bootstrap.run(progress, |tar| read_archive(tar, spool).and_then(forget_host))?;
            progress("writing the root image");
            squashfs::build(image, |output| tree.write_tar(output))
        })
    }
}

/// Accepts what Debian policy does, except a final `-`, which tells apt to remove the package.
fn package_name(name: &str) -> Result<&str> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let valid = name.len() >= 2
        && name.starts_with(plain)
        && !name.ends_with('-')
        && name.chars().all(|c| plain(c) || "+-.".contains(c));
    if valid { Ok(name) } else { Err(Error::BadPackage(name.to_owned())) }
}

fn forget_host(mut tree: Tree) -> io::Result<Tree> {
    tree.remove(Path::new("etc/apt/apt.conf.d/99mmdebstrap"));
    NEUTRAL_FILES.into_iter().try_for_each(|(path, text)| tree.put_file(path, text))?;
    Ok(tree)
}

/// Unpacks only regular files, so no device, link or read-only directory lands on the host.
fn unpack_files(tar: &mut dyn Read, dir: &Path) -> io::Result<()> {
    for entry in tar::Archive::new(&mut *tar).entries()? {
        let mut entry = entry?;
        if entry.header().entry_type().is_file() {
            entry.unpack_in(dir)?;
        }
    }
    io::copy(tar, &mut io::sink()).map(drop)
}
