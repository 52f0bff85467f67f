//! What jobs, hooks and file requests share.

use std::fs::File;
use std::io;

use forkd_wire::{ImageConfig, MAX_CHUNK};

use crate::cgroup::Cgroups;
use crate::console::Step;
use crate::memory::OomKills;
use crate::session::NameFiles;
use crate::stream::Drains;
use crate::users::Users;

pub struct Guest {
    pub image: ImageConfig,
    pub users: Users,
    pub cgroups: Cgroups,
    pub oom_kills: OomKills,
    pub drains: Drains,
    pub name_files: NameFiles,
    /// The overlay's upper directory.
    pub changes: File,
    /// `/dev/null`, for reading.
    pub null: File,
    /// Scratch space for one read of [`MAX_CHUNK`] bytes.
    pub buffer: Vec<u8>,
}

impl Guest {
    pub fn new(changes: File, memory: u64) -> io::Result<Self> {
        Ok(Self {
            image: ImageConfig::default(),
            users: Users::new("/etc".as_ref()),
            cgroups: Cgroups::new(memory)?,
            oom_kills: OomKills::new().step("open the kernel's log")?,
            drains: Drains::default(),
            name_files: NameFiles::new("/etc".as_ref()),
            changes,
            null: File::open("/dev/null").step("open /dev/null")?,
            buffer: vec![0; MAX_CHUNK],
        })
    }
}
