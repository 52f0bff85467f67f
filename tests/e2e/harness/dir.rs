//! A snapshot, sandbox or job, used through plain file operations.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use serde_json::Value;

use super::{text, unique};

#[derive(Debug)]
pub struct Dir {
    pub path: PathBuf,
    owned: bool,
}

impl Dir {
    pub fn at(path: PathBuf) -> Self {
        Self { path, owned: false }
    }

    /// Makes dropping it remove it, with all under it.
    pub fn owned(mut self) -> Self {
        self.owned = true;
        self
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }

    pub fn name(&self) -> &str {
        self.path.file_name().unwrap().to_str().unwrap()
    }

    #[track_caller]
    fn check<T>(&self, what: &str, result: io::Result<T>) -> T {
        let show = |file| text(&fs::read(self.join(file)).unwrap_or_default());
        match result {
            Ok(value) => value,
            Err(error) => panic!("{what} in {:?}: {error}\n{}{}", self.path, show("error"), show("console")),
        }
    }

    #[track_caller]
    pub fn read(&self, file: &str) -> String {
        text(&self.check(file, fs::read(self.join(file))))
    }

    #[track_caller]
    pub fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        self.check(file, fs::write(self.join(file), contents));
    }

    #[track_caller]
    pub fn ctl(&self, commands: &str) {
        self.check(commands, self.try_ctl(commands));
    }

    pub fn try_ctl(&self, commands: &str) -> io::Result<()> {
        fs::write(self.join("ctl"), commands)
    }

    #[track_caller]
    pub fn state(&self) -> String {
        self.read("state").trim().to_owned()
    }

    #[track_caller]
    pub fn info(&self) -> Value {
        serde_json::from_str(&self.read("info")).unwrap()
    }

    /// The process id of its VMM, once it has started.
    #[track_caller]
    pub fn pid(&self) -> u32 {
        super::eventually("the sandbox starts", || self.state() != "starting");
        self.info()["pid"].as_u64().expect("the sandbox has a VMM").try_into().unwrap()
    }

    #[track_caller]
    pub fn last_error(&self) -> String {
        self.read("error").lines().last().unwrap_or_default().to_owned()
    }

    /// The sorted names in one of its directories.
    #[track_caller]
    pub fn list(&self, dir: &str) -> Vec<String> {
        let entries = self.check(dir, fs::read_dir(self.join(dir)));
        let mut names: Vec<String> =
            entries.map(|entry| entry.unwrap().file_name().to_string_lossy().into()).collect();
        names.sort();
        names
    }

    pub fn child(&self, name: &str) -> Self {
        Self::at(self.join("children").join(name))
    }

    pub fn job(&self, name: &str) -> Self {
        Self::at(self.join("jobs").join(name))
    }

    /// A new child, removed on drop.
    #[track_caller]
    pub fn fork(&self) -> Self {
        let child = self.child(&unique("c"));
        self.check("mkdir", fs::create_dir(&child.path));
        child.owned()
    }

    /// A new job beside the queue.
    #[track_caller]
    pub fn new_job(&self, name: &str) -> Self {
        self.check("mkdir", fs::create_dir(&self.job(name).path));
        self.job(name)
    }

    /// Waits for the job, and gives its status.
    #[track_caller]
    pub fn exit(&self) -> u8 {
        self.read("exit").trim().parse().expect("a status")
    }

    /// The stdout of a job that must succeed.
    #[track_caller]
    pub fn answer(&self) -> String {
        let console = || text(&fs::read(self.join("console")).unwrap_or_default());
        assert_eq!(self.exit(), 0, "in {:?}: {}{}", self.path, self.read("stderr"), console());
        self.read("stdout")
    }

    #[track_caller]
    pub fn exec(&self, script: &str) -> String {
        self.write("exec", script);
        self.answer()
    }

    #[track_caller]
    pub fn eval(&self, code: &str) -> String {
        self.write("eval", code);
        self.answer()
    }

    /// Its `run`, with these arguments.
    pub fn run(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.join("run"));
        command.args(arguments);
        command
    }
}

impl Drop for Dir {
    fn drop(&mut self) {
        if self.owned {
            // The test may have removed or moved it.
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}
