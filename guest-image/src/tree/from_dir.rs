//! Listing a host directory.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::rc::Rc;

use super::{Data, Device, Kind, Node, Tree, clamp_time, is_storable_xattr, relative_path};
use crate::Progress;
use crate::error::{Context, Result};

impl Tree {
    /// Lists `root` without following links. Sockets are left out, and mount points stay empty.
    pub fn from_dir(root: &Path, progress: Progress) -> Result<Tree> {
        let device = fs::metadata(root).context("read", root)?.dev();
        let mut tree = Tree::default();
        let mut linked = HashMap::new();
        let mut pending = vec![root.to_owned()];
        while let Some(dir) = pending.pop() {
            for entry in fs::read_dir(&dir).context("read", &dir)? {
                let path = entry.context("read", &dir)?.path();
                let metadata = fs::symlink_metadata(&path).context("read", &path)?;
                let Some(mut node) = describe(&path, &metadata).context("read", &path)?.map(Rc::new) else {
                    continue;
                };
                if !metadata.is_dir() {
                    if metadata.nlink() > 1 {
                        node = Rc::clone(linked.entry((metadata.dev(), metadata.ino())).or_insert(node));
                    }
                } else if metadata.dev() == device {
                    pending.push(path.clone());
                } else {
                    progress(&format!("leaving {} empty: it is another filesystem", path.display()));
                }
                let name = path.strip_prefix(root).expect("the walk stays under its root");
                relative_path(name.as_os_str().as_bytes())
                    .and_then(|name| tree.insert(name, node))
                    .context("store", &path)?;
            }
        }
        Ok(tree)
    }
}

fn describe(path: &Path, metadata: &Metadata) -> io::Result<Option<Node>> {
    let device =
        Device { major: rustix::fs::major(metadata.rdev()), minor: rustix::fs::minor(metadata.rdev()) };
    let kind = match metadata.file_type() {
        kind if kind.is_dir() => Kind::Directory,
        kind if kind.is_file() => {
            let data = Data::Host { path: path.to_owned(), id: (metadata.dev(), metadata.ino()) };
            Kind::File { size: metadata.len(), data }
        }
        kind if kind.is_symlink() => Kind::Symlink(fs::read_link(path)?.into_os_string().into_vec()),
        kind if kind.is_char_device() => Kind::CharDevice(device),
        kind if kind.is_block_device() => Kind::BlockDevice(device),
        kind if kind.is_fifo() => Kind::Fifo,
        _ => return Ok(None),
    };
    Ok(Some(Node {
        kind,
        mode: metadata.mode() & 0o7777,
        uid: metadata.uid(),
        gid: metadata.gid(),
        mtime: clamp_time(metadata.mtime()),
        xattrs: xattrs(path)?,
    }))
}

fn xattrs(path: &Path) -> io::Result<BTreeMap<Vec<u8>, Vec<u8>>> {
    let mut found = BTreeMap::new();
    let names = match xattr::list(path) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => return Ok(found),
        names => names?,
    };
    for name in names.filter(|name| is_storable_xattr(name.as_bytes())) {
        if let Some(value) = xattr::get(path, &name)? {
            found.insert(name.into_vec(), value);
        }
    }
    Ok(found)
}
