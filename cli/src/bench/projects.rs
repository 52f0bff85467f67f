//! Building a Dockerfile, and `run --here`.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use forkd_client::Name;

use super::fixture::{Fixture, ask, in_turn, timed};
use super::report::{Bound, Report};

const STEPS: usize = 10;
/// A step that has some work to do.
const WORK: &str = "seq 100000 | sort -r | gzip >/tmp/sorted";
const FILES_PER_DIR: usize = 100;

/// `files` is how many the shared directory has.
pub fn measure(fixture: &Fixture, files: usize, report: &mut Report) -> Result<()> {
    if ask(&*fixture.sandbox()?, "exec", WORK).is_err() {
        report.cannot("Dockerfiles and run --here", "the snapshot lacks sh, seq, sort or gzip");
        return Ok(());
    }
    measure_builds(fixture, report).and_then(|()| measure_here(fixture, files, report))
}

fn time(command: &mut Command) -> Result<f64> {
    let (millis, output) = timed(|| Ok(command.stdin(Stdio::null()).output()?))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(millis)
}

/// A Dockerfile that no build has seen. Its snapshot and its steps are removed on drop.
struct Build<'a> {
    fixture: &'a Fixture,
    tag: Name,
    context: tempfile::TempDir,
}

impl<'a> Build<'a> {
    fn new(fixture: &'a Fixture, command: &str, steps: usize) -> Result<Self> {
        let (tag, context) = (fixture.name()?, tempfile::tempdir()?);
        let step = format!("RUN {command} # {tag}\n");
        let text = format!("FROM snapshot:{}\n{}", fixture.snapshot.tag, step.repeat(steps));
        fs::write(context.path().join("Dockerfile"), text)?;
        Ok(Self { fixture, tag, context })
    }

    fn time(&self) -> Result<f64> {
        let mut bake = Command::new(std::env::current_exe()?);
        bake.args(["bake", self.tag.as_str(), "--replace", "--net=none", "--dockerfile"])
            .arg(self.context.path());
        time(bake.env("FORKD_ROOT", self.fixture.tree.root()))
    }
}

impl Drop for Build<'_> {
    fn drop(&mut self) {
        let mut next = Some(self.tag.clone());
        while let Some(snapshot) = next.and_then(|tag| self.fixture.tree.snapshot(tag).ok()) {
            let parent = snapshot.info().ok().and_then(|info| info.parent);
            next = parent.filter(|tag| tag.is_cache() && *tag != self.fixture.snapshot.tag);
            let _ = snapshot.remove();
        }
    }
}

fn measure_builds(fixture: &Fixture, report: &mut Report) -> Result<()> {
    let twice = |_| Build::new(fixture, WORK, STEPS).and_then(|build| Ok((build.time()?, build.time()?)));
    let (first, again) = (0..fixture.rounds).map(twice).collect::<Result<(Vec<_>, Vec<_>)>>()?;
    let ratio = report.time("an unchanged rebuild", again) / report.time("a first build of 10 steps", first);
    report.target("an unchanged rebuild / the first build", ratio, "x", Bound::AtMost(0.05));

    let empty = |steps| Build::new(fixture, ":", steps)?.time();
    let step = || Ok((empty(STEPS + 1)? - empty(1)?) / STEPS as f64);
    let (step, by_hand) = in_turn(fixture.rounds, step, || time_chain(fixture))?;
    let ratio =
        report.time("an empty step", step) / report.time("a fork, an empty job and a branch", by_hand);
    report.target("an empty step / a fork and a branch", ratio, "x", Bound::AtMost(1.0));
    Ok(())
}

/// The time for each link of a chain that is made as a build makes it.
fn time_chain(fixture: &Fixture) -> Result<f64> {
    let mut chain = vec![fixture.branch(&*fixture.sandbox()?, "diff")?];
    let (millis, ()) = timed(|| {
        (0..STEPS).try_for_each(|last| {
            let child = fixture.fork(&chain[last])?;
            ask(&child, "exec", ":")?;
            fixture.branch(&child, "diff").map(|link| chain.push(link))
        })
    })?;
    Ok(millis / STEPS as f64)
}

fn measure_here(fixture: &Fixture, files: usize, report: &mut Report) -> Result<()> {
    let (child, project) = (fixture.sandbox()?, tempfile::tempdir()?);
    for nth in 0..files {
        let dir = project.path().join((nth / FILES_PER_DIR).to_string());
        fs::create_dir_all(&dir).and_then(|()| fs::write(dir.join(nth.to_string()), "text\n"))?;
    }
    let timed_in = |program: &Path, arguments: &[&str]| {
        time(Command::new(program).args(arguments).current_dir(&project))
    };
    let tags_before = fixture.tree.all_tags()?;
    let measured =
        [("a sandbox", child.path()), ("a snapshot", fixture.snapshot.path())].map(|(kind, dir)| {
            let run = |arguments: &[&str]| timed_in(&dir.join("run"), arguments);
            run(&["--here", "true"])?;
            let allowed = || Ok(2.0 * run(&["true"])? + timed_in(Path::new("find"), &["-size", "+1"])?);
            let (here, allowed) = in_turn(fixture.rounds * 5, || run(&["--here", "true"]), allowed)?;
            let ratio = report.time(format!("{kind}'s run --here true, with {files} unchanged files"), here)
                / report.time(format!("{kind}'s run true twice, and a scan"), allowed);
            report.target(
                format!("{kind}'s run --here true / run true twice, and a scan"),
                ratio,
                "x",
                Bound::AtMost(1.0),
            );
            anyhow::Ok(())
        });
    let is_our_copy =
        |tag: &&Name| tag.as_str().starts_with(forkd_client::COPY_PREFIX) && !tags_before.contains(tag);
    for tag in fixture.tree.all_tags()?.iter().filter(is_our_copy) {
        // It goes once its last child has.
        fixture.tree.snapshot(tag)?.expire(Duration::from_millis(1))?;
    }
    measured.into_iter().collect()
}
