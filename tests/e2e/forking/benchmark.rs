//! `forkd bench` reports every figure and leaves nothing behind. No test judges a time.

use serde_json::Value;

use crate::harness::*;

fn names(report: &Value, list: &str) -> Vec<String> {
    let check = |entry: &Value| {
        assert!(entry["value"].as_f64().is_some_and(f64::is_finite), "{entry}");
        entry["name"].as_str().unwrap().to_owned()
    };
    report[list].as_array().unwrap().iter().map(check).collect()
}

fn bench(host: &Host, options: &[&str]) -> Value {
    let json = succeed(host.forkd(&["bench", "--json", "--rounds", "1", "--children", "1,2"]).args(options));
    let status = host.status();
    assert_eq!((&status["snapshots"], &status["sandboxes"]), (&1.into(), &0.into()));
    serde_json::from_str(&json).unwrap()
}

#[test]
fn the_benchmark_needs_only_a_snapshot() {
    let host = Host::new(&[]);
    assert_contains(&refuse(&mut host.forkd(&["bench"])), "no snapshot");
    host.bake_tiny("only", &[]);
    assert_contains(&refuse(&mut host.forkd(&["bench", "olny"])), "the tags are only");

    let report =
        bench(&host, &["--only", "forks,spares,family,serial,crowd,branches,packs", "--paused", "2"]);
    assert_eq!(host.tag("only").info()["spares"], 0);
    assert_eq!(report["machine"]["vmm"], vmm());
    let figures = names(&report, "figures");
    for name in [
        "cold boot to its answer",
        "2 children, mkdir to answer",
        "2 children, bare VMM",
        "1 child, mkdir to answer, with spares",
        "1 child beside 2 paused",
        "1 child, mkdir to answer, cold",
        "host memory, 2 siblings",
        "a fork's CPU time",
        "unpack",
    ] {
        assert!(figures.iter().any(|figure| figure == name), "{name} is not in {figures:?}");
    }
    assert_eq!(names(&report, "targets")[0], "cold boot / 1 child");
    assert_contains(report["not_measured"][0].as_str().unwrap(), "Python");
}

#[test]
fn the_benchmark_loads_the_daemon_and_cleans_up() {
    let host = Host::new(&[]);
    host.bake_tiny("only", &[]);
    let report = bench(&host, &["--only", "scale", "--scale", "10"]);
    let expected = ["ten times the tags removed", "ten times the jobs", "ten times the entries in ls -l"];
    assert_eq!(names(&report, "targets"), expected);
}

#[test]
fn a_part_that_fails_loses_no_other_figure() {
    let host = Host::new(&["--max-sandboxes", "3"]);
    host.bake_tiny("only", &[]);
    let options = ["bench", "--json", "--rounds", "1", "--paused", "4", "--only", "crowd,packs"];
    let output = host.forkd(&options).output().unwrap();
    assert!(!output.status.success());
    assert_contains(&text(&output.stderr), "could not measure crowd");

    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_contains(report["not_measured"][0].as_str().unwrap(), "--max-sandboxes");
    assert!(names(&report, "figures").contains(&"unpack".to_owned()));
    assert_eq!(host.status()["sandboxes"], 0);
}

#[test]
#[ignore = "soak: every part of the benchmark"]
fn the_whole_benchmark_runs() {
    let host = Host::new(&["--start-timeout", "5m"]);
    host.bake("py", &["--debian", "python3,python3-numpy", "--warm", "import numpy", "--memory", "1536M"]);
    let report = bench(&host, &["--paused", "5", "--scale", "50", "--disk", "256M"]);
    assert_eq!(names(&report, "targets").len(), 60);
    assert_eq!(report["not_measured"], serde_json::json!([]));
}
