//! Moving snapshots between hosts: as one file, or through a registry. docs/sharing.md has the formats.

mod contents;
mod pack;
mod registry;

use std::path::PathBuf;

use forkd_oci::Reference;
use forkd_store::Name;

pub use contents::Contents;
pub use registry::forget_downloads;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a snapshot, with all that it needs, to one file
    Pack {
        tag: String,
        /// The file, or - for standard output
        file: PathBuf,
    },
    /// Add the snapshot in a pack
    Unpack {
        /// The file, or - for standard input
        file: PathBuf,
        /// Its name here [default: the one that it was packed with]
        tag: Option<Name>,
    },
    /// Send a snapshot to an OCI registry
    Push {
        tag: String,
        #[arg(value_name = "REF")]
        reference: String,
    },
    /// Add a snapshot from an OCI registry
    Pull {
        #[arg(value_name = "REF")]
        reference: String,
        /// Its name here [default: the one that it was pushed with]
        tag: Option<Name>,
    },
}

pub fn run(command: Command) -> anyhow::Result<()> {
    let tree = crate::client::Tree::open()?;
    tree.require_operator("move snapshots in or out")?;
    // Parsed here, since the argument parser would repeat a password that was written into one.
    match command {
        Command::Pack { tag, file } => pack::pack(&tree, &tag, &file),
        Command::Unpack { file, tag } => pack::unpack(&tree, &file, tag),
        Command::Push { tag, reference } => registry::push(&tree, &tag, reference.parse::<Reference>()?),
        Command::Pull { reference, tag } => registry::pull(&tree, reference.parse::<Reference>()?, tag),
    }
}
