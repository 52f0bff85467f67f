//! `mount --max-output`: what a sandbox retains is bounded, and nothing is cut in silence.

use std::fs;

use super::support::{feed, noise, wait_until_gone};
use crate::harness::{Host, assert_contains, errno, text};

const LIMIT: usize = 4 << 20;

#[test]
fn the_limit_stops_a_job_but_not_a_pipe() {
    let host = Host::new(&["--max-output", "4M", "--start-timeout", "5m"]);
    let sandbox = host.bake_tiny("tiny", &[]).fork();

    let bytes = noise(LIMIT * 3 / 2);
    let piped = feed(&mut sandbox.run(&["cat"]), &bytes);
    assert!(piped.status.success(), "{}", text(&piped.stderr));
    assert!(piped.stdout == bytes);

    let flood = sandbox.new_job("flood");
    flood.write("exec", "cat /dev/zero");
    assert_eq!(flood.exit(), 125);
    assert_eq!(flood.info()["reason"], "output_limit");
    assert_contains(&flood.read("stderr"), "remove finished jobs");
    assert!(fs::read(flood.join("stdout")).unwrap() == vec![0; LIMIT]);

    // With no room left, a job must not take the start of its input for the whole.
    assert_eq!(errno(fs::write(sandbox.new_job("fed").join("stdin"), "input")), libc::EDQUOT);
    let starved = feed(&mut sandbox.run(&["-c", "cat >/tmp/input"]), b"input");
    assert_eq!(starved.status.code(), Some(125));
    assert_contains(&text(&starved.stderr), "--max-output");

    fs::remove_dir(&flood.path).unwrap();
    wait_until_gone(&sandbox, "/dev/zero");
    assert_eq!(sandbox.exec("echo room again"), "room again\n");
}
