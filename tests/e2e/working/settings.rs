//! The verbs `cd`, `env`, `unenv` and `user`.

use std::fs::{self, File};
use std::io::Write;

use crate::harness::{Dir, assert_contains, errno, refuse, shared, text, tiny, unique};

const REPORT: &str = r#"echo "$(id -un) $PWD ${A-unset} ${B-unset}""#;

fn branch(sandbox: &Dir) -> Dir {
    let tag = unique("settings");
    sandbox.ctl(&format!("branch {tag}"));
    shared().tag(&tag).owned()
}

#[test]
fn settings_pass_from_snapshot_to_sandbox_to_job() {
    let snapshot = branch(&tiny().fork());
    snapshot.ctl("cd /usr\nenv A=snapshot\nenv B=two words # and more\nuser nobody");
    let sandbox = snapshot.fork();
    snapshot.ctl("env A=later");
    assert_eq!(sandbox.exec(REPORT), "nobody /usr snapshot two words # and more\n");

    sandbox.ctl("cd bin\nunenv B\nuser root");
    let job = sandbox.new_job("own");
    job.ctl("cd /etc\nenv B=job\nunenv A\nuser 65534");
    assert_eq!(job.exec(REPORT), "nobody /etc unset job\n");
    assert_eq!(errno(job.try_ctl("cd /")), libc::EBUSY);

    let mut opened = File::create(sandbox.join("exec")).unwrap();
    sandbox.ctl("env A=after");
    opened.write_all(REPORT.as_bytes()).unwrap();
    drop(opened);
    assert_eq!(sandbox.answer(), "root /usr/bin snapshot unset\n");
    assert_eq!(
        sandbox.read("ctl"),
        format!("timeout max\ncd /usr/bin\nuser root\nenv A=after\nunenv B\n{}", crate::harness::NO_BOUNDS)
    );
}

#[test]
fn a_wrong_setting_is_named() {
    let sandbox = tiny().fork();
    for line in ["env A", "env =1", "unenv", "cd", "user a b", "user :"] {
        assert_eq!(errno(sandbox.try_ctl(line)), libc::EINVAL, "{line}");
    }
    assert_eq!(sandbox.read("ctl"), format!("timeout max\n{}", crate::harness::NO_BOUNDS));
    for (name, line) in [("nowhere", "cd /nowhere"), ("noone", "user noone")] {
        let job = sandbox.new_job(name);
        job.ctl(line);
        job.write("exec", "echo ran");
        assert_eq!((job.exit(), job.read("stdout").as_str()), (125, ""));
        assert_contains(&job.read("stderr"), name);
    }
}

#[test]
fn values_of_variables_reach_no_info_error_or_log() {
    const SECRET: &str = "c0rrect-horse";
    let sandbox = tiny().fork();
    let snapshot = branch(&sandbox);
    let job = sandbox.new_job("job");
    for dir in [&snapshot, &sandbox, &job] {
        dir.ctl(&format!("env TOKEN={SECRET}"));
        for mistake in ["env TOKEN @", "env MY TOKEN=@", "evn TOKEN=@", "TOKEN=@", "env T=@\0", "unenv T=@"] {
            assert_eq!(errno(dir.try_ctl(&mistake.replace('@', SECRET))), libc::EINVAL, "{mistake}");
        }
        assert_eq!(errno(dir.try_ctl(&format!("env BIG={}", SECRET.repeat(30_000)))), libc::E2BIG);
    }
    assert_eq!(job.exec("echo $TOKEN").trim(), SECRET);
    assert_eq!(errno(job.try_ctl(&format!("env LATE={SECRET}"))), libc::EBUSY);
    let complaint = refuse(&mut sandbox.run(&["--env", &format!("A B={SECRET}"), "true"]));
    assert!(!complaint.contains(SECRET), "{complaint}");
    assert_contains(&sandbox.read("error"), "env LATE");

    let mut public = vec![job.join("info"), sandbox.join("console"), shared().store.join("daemon.log")];
    public.extend([".status", ".error"].map(|name| shared().root.join(name)));
    public.extend([&snapshot, &sandbox].into_iter().flat_map(|dir| [dir.join("info"), dir.join("error")]));
    for file in public {
        let contents = text(&fs::read(&file).unwrap());
        assert!(!contents.contains(SECRET), "{file:?}: {contents}");
    }
}
