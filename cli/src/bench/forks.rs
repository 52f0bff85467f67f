//! From `mkdir` to a child's answer, and what an idle child costs.

use std::time::Duration;

use anyhow::{Context, Result};

use super::bare::Confinement;
use super::report::{Bound, Report, median};
use super::rig::{Rig, in_turn, mebibytes, timed};
use crate::direct::cpu_time;

const IDLE_TIME: Duration = Duration::from_secs(5);

pub fn measure(rig: &Rig, counts: &[u16], report: &mut Report) -> Result<()> {
    let bare = rig.bare()?;
    bare.answered(rig.question, 1, Confinement::None)?;
    let boots = (0..rig.rounds).map(|_| bare.cold_boot(rig.question)).collect::<Result<_>>()?;
    let cold = report.time("cold boot to its answer", boots);

    for count in counts.iter().copied().map(usize::from) {
        let forked = || rig.settle().and_then(|()| rig.time_forks(count));
        let restored = || rig.settle().and_then(|()| bare.answered(rig.question, count, Confinement::None));
        let (ours, theirs) = in_turn(rig.rounds * if count == 1 { 5 } else { 1 }, forked, restored)?;
        let children = if count == 1 { "1 child".into() } else { format!("{count} children") };
        let ours = report.time(format!("{children}, mkdir to answer"), ours);
        let theirs = report.time(format!("{children}, bare VMM"), theirs);
        match count {
            1 => {
                report.target("cold boot / 1 child", cold / ours, "x", Bound::AtLeast(30.0));
                report.target("1 child / bare VMM", ours / theirs, "x", Bound::AtMost(0.75));
            }
            100.. => report.target(format!("{children} / bare VMM"), ours / theirs, "x", Bound::AtMost(1.15)),
            _ => {}
        }
    }

    let start = |_| {
        rig.settle()?;
        let (admitted, child) = timed(|| rig.fork(&rig.snapshot))?;
        Ok((admitted, admitted + timed(|| child.ctl("wait"))?.0))
    };
    let (admitted, started) = (0..rig.rounds * 5).map(start).collect::<Result<_>>()?;
    let share = report.time("mkdir returns", admitted) / report.time("mkdir to running", started);
    report.target("mkdir returns / mkdir to running", share, "x", Bound::AtMost(0.1));

    let dirtied = (0..rig.rounds).map(|_| dirtied(rig, rig.sandbox()?.pid()?)).collect::<Result<_>>()?;
    report.target("guest memory dirtied by the first answer", median(dirtied), "MiB", Bound::AtMost(2.0));
    report.target("an idle child's CPU", idle_percent(rig)?, "%", Bound::AtMost(0.5));
    Ok(())
}

/// The private pages in a VMM's mappings of the snapshot.
fn dirtied(rig: &Rig, pid: u32) -> Result<f64> {
    let view = rig.snapshot.info()?["id"].as_str().context("the snapshot has no id")?.to_owned();
    let maps = std::fs::read_to_string(format!("/proc/{pid}/smaps"))?;
    let sizes = maps.split(&view).skip(1).map(|mapping| mebibytes(mapping.lines(), "Anonymous:"));
    sizes.reduce(|sum, size| Ok(sum? + size?)).context("the VMM does not map the snapshot")?
}

fn idle_percent(rig: &Rig) -> Result<f64> {
    let child = rig.sandbox()?;
    let pid = child.pid()?;
    // The first moments still hold the tail of the fork's work.
    std::thread::sleep(IDLE_TIME);
    let before = cpu_time(pid)?;
    std::thread::sleep(IDLE_TIME);
    Ok(100.0 * (cpu_time(pid)? - before).as_secs_f64() / IDLE_TIME.as_secs_f64())
}
