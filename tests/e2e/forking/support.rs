//! Looking at the host, and holding jobs still.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use serde_json::Value;

use crate::harness::{Dir, Host, assert_contains, eventually, text, unique};
pub use crate::surviving::support::run_dir;

/// Holds a script until [`open_gate`]. The sandbox needs [`make_gate`] first.
pub const AT_GATE: &str = "read _ </gate";

pub fn make_gate(sandbox: &Dir) {
    sandbox.exec("mkfifo /gate");
}

pub fn open_gate(sandbox: &Dir) {
    sandbox.new_job(&unique("gate")).exec("echo >/gate");
}

/// Starts a script, and waits for the first line that it prints.
#[track_caller]
pub fn begin(sandbox: &Dir, file: &str, program: &str) -> String {
    sandbox.write(file, program);
    let mut line = String::new();
    BufReader::new(File::open(sandbox.join("stdout")).unwrap()).read_line(&mut line).unwrap();
    assert!(line.ends_with('\n'), "it printed no line: {}", sandbox.read("stderr"));
    line
}

/// The job whose streams are the sandbox's own.
pub fn newest(sandbox: &Dir) -> Dir {
    let number = sandbox.list("jobs").iter().filter_map(|name| name.parse::<u64>().ok()).max();
    sandbox.job(&number.expect("the queue has a job").to_string())
}

/// Checks how the queue's newest job ends.
#[track_caller]
pub fn assert_ends(sandbox: &Dir, status: u8, reason: &str, complaint: &str) {
    assert_eq!(sandbox.exit(), status, "{}", sandbox.read("stderr"));
    let info = newest(sandbox).info();
    assert_eq!(
        (&info["state"], &info["exit"], &info["reason"]),
        (&"done".into(), &status.into(), &reason.into())
    );
    assert_contains(&sandbox.read("stderr"), complaint);
}

/// A host shell in `dir`.
pub fn shell(dir: &Path, script: &str) -> Command {
    let mut command = Command::new("sh");
    // The shell changes directory itself, so that no wait on the tree falls inside the spawn.
    command.arg("-ec").arg(format!("cd \"$0\"\n{script}")).arg(dir);
    command
}

/// Waits until a process sleeps in a read or write of a file called `name`.
pub fn wait_until_blocked(process: &Child, name: &str) {
    let proc = PathBuf::from(format!("/proc/{}", process.id()));
    let file = || {
        let call = fs::read_to_string(proc.join("syscall")).ok()?;
        let mut words = call.split(' ');
        words.next()?.parse().ok().filter(|call| [libc::SYS_read, libc::SYS_write].contains(call))?;
        let descriptor = u32::from_str_radix(words.next()?.trim_start_matches("0x"), 16).ok()?;
        fs::read_link(proc.join(format!("fd/{descriptor}"))).ok()
    };
    let is_it = |path: PathBuf| path.file_name().unwrap().to_string_lossy().split(' ').next() == Some(name);
    eventually("the call blocks", || file().is_some_and(is_it));
}

pub fn pid_in(value: &Value) -> u32 {
    value.as_u64().expect("a process id").try_into().unwrap()
}

/// The processes that work in `dir` or name it. VMMs work in their daemon's run directory.
pub fn processes_in(dir: &Path) -> Vec<String> {
    let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let describe = |proc: PathBuf| {
        let arguments = text(&fs::read(proc.join("cmdline")).ok()?).replace('\0', " ");
        let works_there = fs::read_link(proc.join("cwd")).is_ok_and(|cwd| cwd.starts_with(dir));
        // A jailed VMM shows neither, but its cgroup is named after the run directory.
        let name = format!("/{}/", dir.file_name()?.to_str()?);
        let kept_there = fs::read_to_string(proc.join("cgroup")).is_ok_and(|cgroups| cgroups.contains(&name));
        (works_there || kept_there || arguments.contains(dir.to_str().unwrap())).then_some(arguments)
    };
    processes.filter_map(describe).collect()
}

pub fn mounts_in(dir: &Path) -> Vec<String> {
    let table = fs::read_to_string("/proc/self/mounts").unwrap();
    let points = table.lines().filter_map(|line| line.split(' ').nth(1));
    points.filter(|point| Path::new(point).starts_with(dir)).map(str::to_owned).collect()
}

/// Checks that an unmounted host, whose daemon had `run_dir`, has left only its store.
#[track_caller]
pub fn assert_nothing_left(host: &Host, run_dir: &Path) {
    for dir in [host.dir.path(), run_dir] {
        assert_eq!(processes_in(dir), [""; 0]);
        assert_eq!(mounts_in(dir), [""; 0]);
    }
    assert!(!run_dir.exists());
}

/// Checks that a mounted host runs no VMM, and keeps no directory for one.
#[track_caller]
pub fn assert_no_machine(host: &Host) {
    let run_dir = run_dir(host);
    let processes = processes_in(&run_dir);
    assert!(matches!(&processes[..], [only] if only.contains(" keeper ")), "{processes:?}");
    let names = Dir::at(run_dir).list(".");
    assert!(!names.iter().any(|name| name.starts_with("vm-")), "{names:?}");
}
