//! A fork that claims a spare, beside one that does not.

use std::time::Duration;

use anyhow::Result;

use super::report::{Bound, Report};
use super::rig::{Rig, in_turn};

/// A spare tidies up after its rehearsal, which one that has been waiting is long done with.
const WAITING_TIME: Duration = Duration::from_millis(300);

pub fn measure(rig: &Rig, report: &mut Report) -> Result<()> {
    let with = || {
        rig.snapshot.ctl("spares 1")?;
        std::thread::sleep(WAITING_TIME);
        let time = rig.time_forks(1);
        rig.snapshot.ctl("spares 0").and(time)
    };
    let (with, without) = in_turn(rig.rounds * 5, with, || rig.settle().and_then(|()| rig.time_forks(1)))?;
    let with = report.time("1 child, mkdir to answer, with spares", with);
    let without = report.time("1 child, mkdir to answer, without spares", without);
    report.target("without spares / with", without / with, "x", Bound::AtLeast(10.0));
    Ok(())
}
