//! Carries out a plan. Each step is kept as a snapshot, whose tag is a digest of all that went into it.

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use forkd_client::helper::{self, AS_ROOT};
use forkd_client::{
    BranchMode, JobOptions, Name, Program, STEP_PREFIX, Sandbox, Snapshot, ctl_line, parse_name,
};
use forkd_fs::one_line;
use forkd_sync::{Destination, Helper};
use serde_json::{Value, json};

use super::inputs::{Files, digest_of};
use super::mounts::Mount;
use super::plan::{JobSettings, Parent, Plan, State, Step, Work};
use super::{AtLine, Builder};
use crate::error::{Context, Error, Result};
use crate::progress::Event;

const DAY: Duration = Duration::from_secs(86_400);
/// A step that no build has used for this long is dropped.
const KEPT_FOR: Duration = DAY.saturating_mul(7);
/// Raise it when a step with the same inputs comes to give another result.
const CACHE_VERSION: u32 = 1;

fn layer_of(snapshot: &Snapshot) -> Result<String> {
    snapshot.wait()?;
    Ok(snapshot.info()?.id.unwrap_or_default())
}

impl Builder<'_> {
    pub(super) fn build(&self, plan: &Plan) -> Result<Snapshot> {
        let mut built: Vec<Snapshot> = Vec::new();
        for stage in &plan.stages {
            let mut snapshot = match &stage.parent {
                Parent::Start(start) => self.bake_base(start).at(stage.line)?,
                Parent::Stage(index) => built[*index].clone(),
            };
            for step in &stage.steps {
                snapshot = self.step(&snapshot, step, &built)?;
            }
            built.push(snapshot);
        }
        let (last, target) = built.last().zip(plan.stages.last()).expect("a Dockerfile has a stage");
        self.finish(last, &target.state)
    }

    pub(super) fn tag_for(&self, inputs: &str) -> Name {
        let digest = digest_of(format!("{CACHE_VERSION} {} {inputs}", nix::unistd::geteuid()));
        parse_name(&format!("{STEP_PREFIX}{digest:.32}")).expect("the name is valid")
    }

    /// Has `make` make the snapshot `tag`, unless it exists and is not wanted `afresh`.
    pub(super) fn cached(
        &self,
        tag: &Name,
        title: &str,
        afresh: bool,
        make: impl FnOnce() -> Result<()>,
    ) -> Result<Snapshot> {
        let is_ours =
            || self.tree.path_of(tag).metadata().map(|found| found.uid() == nix::unistd::geteuid().as_raw());
        if afresh && is_ours().is_ok_and(|ours| ours) {
            self.tree.snapshot(tag)?.remove()?;
        }
        let (exists, title) = (self.tree.has(tag), one_line(title));
        (self.progress)(Event::Notice(&format!(
            "{} {title:.100}",
            if exists { "Cached:" } else { "Building:" }
        )));
        // Another build of the same step may have been quicker.
        if let Some(error) = (!exists).then(make).and_then(Result::err).filter(|_| !self.tree.has(tag)) {
            return Err(error);
        }
        if !is_ours().context(format_args!("cannot find {tag}"))? {
            return Err(Error::Invalid(format!(
                "another user has taken the name {tag}, which this step needs"
            )));
        }
        let snapshot = self.tree.snapshot(tag)?;
        snapshot.wait()?;
        let left = snapshot.json::<Value>("info")?["expires_unix_ms"]
            .as_u64()
            .map(|due| due.saturating_sub(crate::now_unix_ms()));
        if left.is_none_or(|left| Duration::from_millis(left) < KEPT_FOR - DAY) {
            snapshot.expire(KEPT_FOR)?;
        }
        Ok(snapshot)
    }

    fn step(&self, parent: &Snapshot, step: &Step, stages: &[Snapshot]) -> Result<Snapshot> {
        let files: Vec<&Files> = match &step.work {
            Work::MakeDirs { .. } => Vec::new(),
            Work::Copy { files, .. } => files.iter().collect(),
            Work::Run(run) => run
                .mounts
                .iter()
                .filter_map(|mount| if let Mount::Bind { files, .. } = mount { Some(files) } else { None })
                .collect(),
        };
        let others = files.iter().filter_map(|files| {
            if let Files::Stage { stage, .. } = files { Some(&stages[*stage]) } else { None }
        });
        let layers = others.chain([parent]).map(layer_of).collect::<Result<Vec<_>>>()?;
        let tag = self.tag_for(&json!([layers, step.work]).to_string());
        self.cached(&tag, &step.text, self.dockerfile.no_cache, || {
            let (sandbox, _lease) = parent.lease().at(step.line)?;
            if let Err(cause) = self.work(&sandbox, parent, &step.work, stages) {
                let snapshot = self.keep_failed(&sandbox, &step.settings).ok();
                return Err(Error::Dockerfile { line: step.line, cause: cause.to_string(), snapshot });
            }
            sandbox.branch(&tag, BranchMode::Diff, true).at(step.line)
        })
    }

    fn work(&self, sandbox: &Sandbox, parent: &Snapshot, work: &Work, stages: &[Snapshot]) -> io::Result<()> {
        match work {
            Work::MakeDirs { paths, user } => paths.iter().try_for_each(|path| {
                let settings = helper::settings_for(user.as_deref().or(Some("0:0")), "/");
                sandbox
                    .start_helper(&settings, &helper::argv(&Helper::MakeDir(path.clone())))?
                    .finish(|_| Ok(()))
            }),
            Work::Copy { files, destination, owner, mode } => {
                let path = if files.len() > 1 { format!("{destination}/") } else { destination.clone() };
                let destination =
                    Destination { path: path.into(), of_sources: true, owner: owner.clone(), mode: *mode };
                files.iter().try_for_each(|files| copy(files, stages, sandbox, destination.clone()))
            }
            Work::Run(run) => self.run(run, sandbox, parent, stages),
        }
    }

    fn keep_failed(&self, sandbox: &Sandbox, settings: &JobSettings) -> Result<Name> {
        const LABEL: &str = "forkd.failed-build";
        let tag = parse_name(&format!("{:.56}-failed", self.recipe.tag.as_str()))?;
        // A snapshot of the user's own with that name stays.
        if let Ok(old) = self.tree.snapshot(&tag)
            && old.json::<Value>("info")?["labels"].get(LABEL).is_some()
        {
            old.remove()?;
        }
        configure(sandbox, settings, false)?;
        sandbox.ctl(&format!("label {LABEL}={}", self.recipe.tag))?;
        sandbox.branch(&tag, BranchMode::Diff, true)?;
        self.tree.snapshot(&tag)?.expire(DAY)?;
        Ok(tag)
    }

    /// Makes the settings the defaults of every job. An interpreter that was started before the build knows nothing of it.
    fn finish(&self, parent: &Snapshot, state: &State) -> Result<Snapshot> {
        let restart = !state.is_on_snapshot || state.own.user.is_some();
        let tag = self.tag_for(&json!([layer_of(parent)?, state.own, restart]).to_string());
        self.cached(&tag, "the settings for jobs", false, || {
            let (sandbox, _lease) = parent.lease()?;
            configure(&sandbox, &state.own, restart)?;
            // An image may have no shell and no interpreter, but its user and directory must exist.
            let shell = sandbox.run(Program::Script(":".into()), JobOptions::default())?;
            if shell.exit.status == 125 {
                let cause = String::from_utf8_lossy(&shell.stderr);
                return Err(Error::Guest(format!(
                    "no job can start in this image: {}",
                    one_line(cause.trim())
                )));
            }
            sandbox.run(Program::Code("0".into()), JobOptions::default())?;
            Ok(sandbox.branch(&tag, BranchMode::Diff, true)?)
        })
    }
}

fn configure(sandbox: &Sandbox, settings: &JobSettings, restart: bool) -> Result<()> {
    let JobSettings { env, dir, user } = settings.clone();
    // What a snapshot has in its `ctl` would win over the guest's defaults.
    let old = sandbox.read("ctl")?;
    let has = |start: &str| old.lines().any(|line| line.trim_start_matches("quoted ").starts_with(start));
    let variables = env
        .iter()
        .filter(|(name, _)| has(&format!("env {name}=")) || old.contains(&format!("unenv {name}\n")));
    let mut lines: String =
        variables.map(|(name, value)| ctl_line("env", format!("{name}={value}").as_bytes())).collect();
    lines.extend(dir.iter().filter(|_| has("cd ")).map(|dir| ctl_line("cd", dir.as_bytes())));
    lines.extend(user.iter().filter(|_| has("user ")).map(|user| ctl_line("user", user.as_bytes())));
    sandbox.ctl(&lines)?;
    let configure = Helper::Configure { env: env.into_iter().collect(), dir, user, restart };
    let job = sandbox.start_helper(AS_ROOT, &helper::argv(&configure));
    job.and_then(|job| job.finish(|_| Ok(()))).context("cannot set the defaults of jobs")
}

pub(super) fn copy(
    files: &Files,
    stages: &[Snapshot],
    to: &Sandbox,
    destination: Destination,
) -> io::Result<()> {
    match files {
        Files::Host(files) => {
            unpack(to, Destination { of_sources: !files.is_archive, ..destination }, |input| {
                files.send(&mut &mut *input)
            })
        }
        Files::Stage { stage, patterns, parents } => {
            let (from, _lease) = stages[*stage].lease().map_err(io::Error::other)?;
            let packing =
                from.call_helper(&Helper::Pack { root: "/".into(), parents: *parents }, patterns)?;
            unpack(to, destination, |input| packing.finish(|job| io::copy(&mut job.output, input).map(drop)))
        }
    }
}

/// Has the guest unpack the archive that `send` writes.
pub(super) fn unpack(
    to: &Sandbox,
    destination: Destination,
    send: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    to.start_helper(AS_ROOT, &helper::argv(&Helper::Unpack(destination)))?.finish(|job| send(job.input()))
}
