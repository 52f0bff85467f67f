//! `.events`, `.metrics` and the audit log.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::*;

fn json_lines(path: &Path) -> Vec<Value> {
    fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn field<'a>(line: &'a Value, name: &str) -> &'a str {
    line[name].as_str().unwrap_or_default()
}

#[test]
fn tail_follows_a_sandbox_through_its_life() {
    let (snapshot, events) = (tiny(), shared().root.join(".events"));
    let mut tail = Command::new("tail");
    let mut tail =
        tail.args(["-s", "0.05", "-n", "+1", "-f"]).arg(&events).stdout(Stdio::piped()).spawn().unwrap();
    let sandbox = snapshot.fork();
    let (path, tag) = (format!("tiny/children/{}", sandbox.name()), unique("observed"));
    sandbox.write("exec", "exit 3");
    assert_eq!(sandbox.exit(), 3);
    sandbox.ctl(&format!("pause\nresume\nbranch {tag}\nhibernate\nresume\nrestore {tag}"));
    signal(sandbox.pid(), Signal::SIGKILL);
    eventually("it fails", || sandbox.state() == "failed");
    drop((sandbox, shared().tag(&tag).owned()));

    let lines = BufReader::new(tail.stdout.take().unwrap()).lines();
    let all = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let ours = all.filter(|line| {
        [&path, &format!("{path}/jobs/1"), &tag].iter().any(|ours| *ours == field(line, "path"))
    });
    let seen: Vec<Value> = ours.take(12).collect();
    tail.kill().and_then(|()| tail.wait()).unwrap();
    let told =
        seen.iter().map(|line| format!("{} {}", field(line, "event"), field(line, "how")).trim().to_owned());
    assert_eq!(
        told.collect::<Vec<_>>().join(", "),
        "sandbox.starting, sandbox.running forked, job.done, sandbox.paused, sandbox.running, snapshot.ready, \
         sandbox.hibernated, sandbox.running woken, sandbox.running restored, sandbox.failed, sandbox.removed, \
         snapshot.removed"
    );
    assert_eq!(seen[2]["exit"], 3);
    assert_contains(field(&seen[9], "cause"), "SIGKILL");
}

#[test]
fn metrics_pass_promtool_and_count() {
    let file = shared().root.join(".metrics");
    let sample = |name: &str| {
        let text = fs::read_to_string(&file).unwrap();
        let value =
            text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse::<f64>().ok());
        value.unwrap_or_else(|| panic!("no {name} in {text}"))
    };
    let counts = || {
        ["forkd_fork_duration_seconds_count", "forkd_branch_pause_seconds_count", "forkd_jobs_total"]
            .map(sample)
    };
    let before = counts();
    let sandbox = tiny().fork();
    sandbox.fork().exec("true");
    assert!(counts().iter().zip(before).all(|(now, before)| *now > before));
    assert!(sample("forkd_sandboxes_active") >= 1.0 && sample("forkd_snapshots_total") >= 1.0);
    assert!(sample("forkd_branches_in_flight") <= sample("forkd_branch_concurrency_cap"));
    assert_eq!(sample(&format!("forkd_build_info{{version=\"{}\"}}", env!("CARGO_PKG_VERSION"))), 1.0);
    succeed(Command::new(tool("promtool")).args(["check", "metrics"]).stdin(fs::File::open(&file).unwrap()));
}

#[test]
fn the_audit_log_says_who_did_what_and_follows_logrotate() {
    let host = Host::unmounted();
    let log = host.dir.path().join("audit");
    host.mount(&["--audit-log", log.to_str().unwrap()]);
    let snapshot = host.bake_tiny("t", &[]);
    let sandbox = snapshot.child("a");
    fs::create_dir(&sandbox.path).unwrap();
    sandbox.ctl("env TOKEN=hunter2");
    sandbox.write("exec", "exit 4 # hunter2");
    sandbox.exit();
    assert_eq!(errno(fs::create_dir(snapshot.join("children/x\"}\n{\"uid\":7"))), libc::EINVAL);

    let config = host.dir.path().join("logrotate.conf");
    fs::write(&config, format!("{} {{\nrotate 1\n}}\n", log.display())).unwrap();
    let mut logrotate = host.command("logrotate");
    succeed(
        logrotate
            .env("PATH", "/usr/sbin:/usr/bin")
            .arg("-f")
            .arg("-s")
            .arg(host.dir.path().join("state"))
            .arg(&config),
    );
    fs::remove_dir_all(&sandbox.path).unwrap();

    let summary = |path: &Path| {
        let lines = json_lines(path);
        let uid = nix::unistd::geteuid().as_raw();
        assert!(lines.iter().all(|line| line["uid"] == uid || line["operation"] == "mount"), "{lines:?}");
        assert!(!fs::read_to_string(path).unwrap().contains("hunter2"));
        let line = |line: &Value| ["operation", "path", "outcome"].map(|name| field(line, name)).join(" | ");
        lines.iter().map(line).collect::<Vec<_>>()
    };
    let expected = [
        "mount |  | ok",
        "mkdir a | t/children/a | ok",
        "env TOKEN | t/children/a | ok",
        "start a job | t/children/a | ok",
        "job ended | t/children/a/jobs/1 | exit 4",
        r#"mkdir x"}\n{"uid":7 | t/children/x"}\n{"uid":7 | EINVAL"#,
    ];
    assert_eq!(summary(&log.with_extension("1")), expected);
    assert_eq!(summary(&log), ["rmdir 1 | t/children/a/jobs/1 | ok", "rmdir a | t/children/a | ok"]);
}
