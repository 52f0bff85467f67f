//! Jobs in a running child.

use std::fs::File;
use std::io::Read;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use super::report::{Bound, Report, median};
use super::rig::{NUMPY, Rig, in_turn, mebibytes, timed};
use crate::client::Dir;

const SMALL_OUTPUT: u64 = 20 << 20;

pub fn measure(rig: &Rig, report: &mut Report) -> Result<()> {
    let child = rig.sandbox()?;
    let ask = |file, text| Ok(timed(|| child.ask(file, text))?.0);
    if rig.question == NUMPY {
        let bare = rig.bare()?.started(NUMPY, 1)?;
        let eval = || {
            Ok(timed(|| child.write("eval", NUMPY.text).and_then(|()| rig.check(&child.read("stdout")?)))?.0)
        };
        let (evals, trips) = in_turn(rig.rounds * 100, eval, || bare.ask(NUMPY))?;
        let (eval, trip) = (report.time("a warm eval", evals), report.time("its raw round trip", trips));
        report.target("a warm eval / its raw round trip", eval / trip, "x", Bound::AtMost(1.5));
        let imports =
            (0..rig.rounds).map(|_| ask("exec", "python3 -c 'import numpy'")).collect::<Result<_>>()?;
        let ratio = report.time("python3 -c 'import numpy'", imports) / eval;
        report.target("python3 -c 'import numpy' / a warm eval", ratio, "x", Bound::AtLeast(50.0));
    } else {
        report.cannot("a warm eval", "the snapshot's interpreter has not imported numpy");
    }

    let run = || {
        let (millis, status) = timed(|| {
            Ok(Command::new(child.0.join("run")).arg("true").stdin(Stdio::null()).output()?.status)
        })?;
        ensure!(status.success(), "`run true` ended with {status}");
        Ok(millis)
    };
    let (runs, execs) = in_turn(rig.rounds * 10, run, || ask("exec", "true"))?;
    let ratio = report.time("run true", runs) / report.time("exec true", execs);
    report.target("run true / exec true", ratio, "x", Bound::AtMost(1.5));

    let (mut small_peaks, mut large_peaks) = (Vec::new(), Vec::new());
    let small = || output(rig, &child, SMALL_OUTPUT, &mut small_peaks);
    let (small, large) =
        in_turn(rig.rounds, small, || output(rig, &child, 10 * SMALL_OUTPUT, &mut large_peaks))?;
    let small = report.time("20 MiB of output", small);
    let large = report.time("200 MiB of output", large);
    report.target("ten times the output, in time", large / small, "x", Bound::AtMost(11.0));
    let small = report.figure("daemon's peak memory, 20 MiB of output", median(small_peaks), "MiB");
    let large = report.figure("daemon's peak memory, 200 MiB of output", median(large_peaks), "MiB");
    // The slack is the allocator's: it keeps a few freed buffers for each thread.
    report.target("ten times the output, in daemon memory", large / small, "x", Bound::AtMost(1.1));
    Ok(())
}

/// The time to produce and read `bytes` of output. The daemon's peak memory goes to `peaks`.
fn output(rig: &Rig, child: &Dir, bytes: u64, peaks: &mut Vec<f64>) -> Result<f64> {
    let daemon = format!("/proc/{}", rig.tree.status.pid);
    // This resets the high-water mark.
    std::fs::write(format!("{daemon}/clear_refs"), "5")?;
    let job = Dir(child.0.join("jobs/output"));
    std::fs::create_dir(&job.0)?;
    let (millis, read) = timed(|| {
        job.write("exec", &format!("dd if=/dev/zero bs=65536 count={} 2>/dev/null", bytes >> 16))?;
        let (mut stdout, mut buffer, mut total) = (File::open(job.0.join("stdout"))?, vec![0; 128 << 10], 0);
        while let count @ 1.. = stdout.read(&mut buffer)? {
            total += count as u64;
        }
        Ok(total)
    })?;
    ensure!(read == bytes, "{read} bytes of output came in place of {bytes}: {}", job.read("stderr")?);
    job.remove()?;
    peaks.push(mebibytes(std::fs::read_to_string(format!("{daemon}/status"))?.lines(), "VmHWM:")?);
    Ok(millis)
}
