//! Building a snapshot from a Dockerfile. docs/reference/dockerfile.md is its manual.
//!
//! `syntax` reads the file, and `plan` works out every step before any runs. Each step is then a fork of the one
//! before it and a branch, whose tag is made from all its inputs.

mod base;
mod build;
mod inputs;
mod lines;
mod mounts;
mod plan;
mod run;
mod syntax;
mod words;

use std::collections::BTreeMap;
use std::path::PathBuf;

use forkd_client::{Name, Snapshot, Tree};
use forkd_fs::Status;

use crate::error::{Context, Error, Result};
use crate::progress::Progress;
use crate::recipe::{Base, Recipe, Source};

/// docs/reference/dockerfile.md describes each field under the option of the same name.
#[non_exhaustive]
pub struct Dockerfile {
    pub file: PathBuf,
    /// With `None`, the file's directory.
    pub context: Option<PathBuf>,
    pub target: Option<String>,
    pub build_args: BTreeMap<String, String>,
    /// By id.
    pub secrets: BTreeMap<String, Vec<u8>>,
    pub no_cache: bool,
    pub start_cmd: bool,
}

impl Dockerfile {
    pub fn new(file: PathBuf) -> Self {
        let (build_args, secrets) = Default::default();
        Self { file, context: None, target: None, build_args, secrets, no_cache: false, start_cmd: false }
    }
}

/// One build in progress.
struct Builder<'a> {
    tree: &'a Tree,
    status: Status,
    dockerfile: &'a Dockerfile,
    recipe: &'a Recipe,
    /// All but its root.
    machine: &'a Base,
    progress: Progress<'a>,
}

/// Builds `dockerfile`, and then bakes `recipe` on the result. The recipe's source must be a [`Source::Base`], which is
/// the machine for each `FROM` of an image; its root is ignored.
pub fn bake(
    tree: &Tree,
    dockerfile: &Dockerfile,
    mut recipe: Recipe,
    progress: Progress<'_>,
) -> Result<Snapshot> {
    let Source::Base(machine) = &recipe.source else {
        return Err(Error::Invalid("a Dockerfile names its own base".into()));
    };
    if !recipe.replace && tree.has(&recipe.tag) {
        return Err(Error::Exists(recipe.tag));
    }
    let text = std::fs::read_to_string(&dockerfile.file)
        .context(format_args!("cannot read {:?}", dockerfile.file))?;
    let builder = Builder { tree, status: tree.status()?, dockerfile, recipe: &recipe, machine, progress };
    let plan = builder.plan(&syntax::parse(&text)?)?;
    let built: Name = builder.build(&plan)?.tag;
    let (start, check) = plan.start.unzip();
    recipe.start.splice(0..0, start.map(Into::into));
    recipe.source = Source::Snapshot(built.to_string());
    crate::bake::bake_checked(tree, &recipe, check.flatten().as_deref(), progress)
}

/// Says which line an error is about.
trait AtLine<T> {
    fn at(self, line: usize) -> Result<T>;
}

impl<T, E: std::fmt::Display> AtLine<T> for Result<T, E> {
    fn at(self, line: usize) -> Result<T> {
        self.map_err(|cause| Error::Dockerfile { line, cause: cause.to_string(), snapshot: None })
    }
}
