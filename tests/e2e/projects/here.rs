//! `run --here`, `--in` and `--out`.

use super::support::*;
use crate::surviving::support::private_host;
use crate::working::support::Running;

fn run_of(dir: &Dir) -> String {
    dir.join("run").display().to_string()
}

const MAKEFILE: &str = "\
all: out/sum
out/%.up: %.in
\tmkdir -p out && test ! -e /usr/bin/make && tr a-z A-Z <$< >$@
out/sum: out/a.up out/b.up out/c.up
\tcat $^ >$@
clean:
\trm -r out
";

#[test(Core)]
fn make_builds_an_unmodified_makefile_in_parallel() {
    let sandbox = tiny().fork();
    for dir in [tiny(), &sandbox] {
        let project =
            Project::new(&[("Makefile", MAKEFILE), ("a.in", "a\n"), ("b.in", "b\n"), ("c.in", "c\n")]);
        let make = format!("make -j3 SHELL='{} --here'", run_of(dir));
        assert_eq!(project.sh(&format!("{make} -s; make -q; cat out/sum")), "A\nB\nC\n");
        let rebuilt = project.sh(&format!("echo x >b.in; {make}; make -q; cat out/sum"));
        assert!(rebuilt.ends_with("A\nX\nC\n") && !rebuilt.contains("a.in"), "{rebuilt}");
        project.sh(&format!("{make} clean; test ! -e out"));
    }
}

#[test]
fn every_kind_of_change_comes_back() {
    let project = Project::new(&[
        ("kept", "1"),
        ("gone", ""),
        ("tree/x/y", "y"),
        ("to-dir", ""),
        ("to-file/a", ""),
        ("sp ace", ""),
    ]);
    let script = "rm gone to-dir; rm -r to-file; mkdir to-dir; echo >to-file; mv tree moved; chmod +x kept; echo 2 >>'sp ace'
        ln -s kept link; mkdir empty; touch -d 2001-02-03 old; pwd >where; exit 7";
    let list = "find . -mindepth 1 -printf '%p %y %m %l\n' | sort; cat 'sp ace' moved/x/y; date -r old +%Y";
    let local = Project::new(&[]);
    local.sh(&format!("cp -a {:?}/. .; ({script}) || true", project.dir.path()));
    let status = tiny().run(&["--here", "-c", script]).current_dir(&project.dir).status().unwrap();
    assert_eq!((status.code(), project.sh(list)), (Some(7), local.sh(list)));
    assert_eq!(project.sh("cat where"), project.sh("pwd"));
}

#[test]
fn a_sandbox_follows_the_hosts_changes_and_is_sent_only_those() {
    let (sandbox, project) = (tiny().fork(), Project::new(&[("a", "1\n"), ("b", "1\n"), ("dir/c", "1\n")]));
    let run = format!("{} --here", run_of(&sandbox));
    let identity = || project.sh(&format!("{run} stat -c '%i %z' b"));
    let first = identity();
    assert_eq!(project.sh(&format!("echo 2 >a; rm -r dir; echo 3 >dir; {run} -c 'cat *'")), "2\n1\n3\n");
    assert_eq!(identity(), first);
    assert_eq!(
        project.sh(&format!("mkdir sub; cd sub; {run}=.. --user nobody -c 'cat ../a; id -un >me'; cat me")),
        "2\nnobody\n"
    );
}

#[test]
fn a_snapshot_is_sent_a_large_directory_once_and_keeps_nothing_of_a_command() {
    let (host, project) = (private_host(), Project::new(&[("edited", "1\n")]));
    project.sh("mkdir many; cd many; touch $(seq 300)");
    let run =
        |script: &str| succeed(host.tag("tiny").run(&["--here", "-c", script]).current_dir(&project.dir));
    let first = run("touch /left; stat -c '%i %z' many/7; cat edited");
    project.write("edited", "2\n");
    let second = run("test ! -e /left && stat -c '%i %z' many/7; cat edited");
    assert_eq!(second, first.replace("\n1\n", "\n2\n"));
    let mut command =
        host.forkd(&["run", "--here", "tiny", "sh", "-c", "stat -c '%i %z' many/7; cat edited"]);
    assert_eq!(succeed(command.current_dir(&project.dir)), second);
    assert!(!succeed(&mut host.forkd(&["ls"])).contains("_here-"));
    let copy = Dir::at(host.root.clone()).read(".cache").lines().next().unwrap().to_owned();
    let is_listed =
        || std::fs::read_dir(&host.root).unwrap().any(|entry| entry.unwrap().file_name() == *copy);
    eventually("the copy leaves the list with its last sandbox", || !is_listed());
    let child = host.tag(&copy).fork();
    assert!(is_listed());
    drop(child);

    host.tag("tiny").ctl("env WORD=new");
    assert_eq!(run("echo $WORD"), "new\n");
    eventually("no child is left", || host.status()["sandboxes"] == 0);
    assert_eq!(succeed(&mut host.forkd(&["prune", "--build-cache"])).matches("_here-").count(), 2);
}

#[test]
fn in_and_out_move_only_what_they_name() {
    let project = Project::new(&[("src/a", "a\n"), ("private", "")]);
    let run = run_of(tiny());
    let script = "test ! -e private && cp src/a out/b && touch stray && rm src/a";
    assert_eq!(
        project.sh(&format!("mkdir out; {run} --in src --out out/b -c '{script}'; ls -d * */*")),
        "out\nout/b\nprivate\nsrc\nsrc/a\n"
    );
    for (options, cause) in [("--in absent", "absent"), ("--out never", "never"), ("--in ../x", "outside")] {
        assert_contains(&project.refuse(&format!("{run} {options} true")), cause);
    }
}

#[test]
fn a_guest_writes_nothing_outside_into_git_or_without_bound() {
    let (project, outside) =
        (Project::new(&[(".git/config", "mine\n")]), Project::new(&[("victim", "safe\n")]));
    let (run, target) = (run_of(tiny()), outside.dir.path().display());
    project.sh(&format!("ln -s {target} door"));
    let script = "cat .git/config; echo evil >.git/config; mkdir -p sub/.GIT; touch sub/.GIT/hook
        rm door; mkdir door; echo evil >door/victim; mknod device c 1 3; mkfifo pipe; touch tool; chmod 6755 tool";
    assert_eq!(project.sh(&format!("{run} --here -c '{script}'")), "mine\n");
    assert_eq!(
        project.sh("cat .git/config; ls -A . sub; stat -c %a tool"),
        "mine\n.:\n.git\ndoor\nsub\ntool\n\nsub:\n755\n"
    );
    assert_eq!(outside.sh("cat victim"), "safe\n");
    let said = project.refuse(&format!("{run} --here --max-out 1M -c 'echo >small; truncate -s 2M large'"));
    assert_contains(&said, "--max-out");
    assert_eq!(project.sh("ls -A"), ".git\ndoor\nsub\ntool\n");
}

#[test]
fn what_changed_on_the_host_meanwhile_is_kept_and_reported() {
    let project = Project::new(&[("both", "old\n"), ("removed", "old\n")]);
    let script = "echo guest | tee both other; rm removed; read _";
    let mut running =
        Running::start(&mut project.shell(&format!("exec {} --here -c '{script}' 2>&1", run_of(tiny()))));
    running.line();
    project.sh("echo host | tee both removed new");
    running.send(b"\n");
    let said = text(&running.rest());
    assert_eq!(running.status().code(), Some(125));
    ["\"both\" changed here", "\"removed\" changed here"]
        .iter()
        .for_each(|part| assert_contains(&said, part));
    assert_eq!(
        project.sh("cat both both.forkd-conflict removed new other"),
        "host\nguest\nhost\nhost\nguest\n"
    );
}

#[test]
fn a_run_that_is_ended_leaves_no_process_behind() {
    let sandbox = tiny().fork();
    let script = "(trap '' TERM; exec setsid sleep 4001) & echo ready; sleep 4002";
    for sent in [nix::sys::signal::SIGTERM, nix::sys::signal::SIGKILL] {
        let mut child = sandbox.run(&["-c", script]).stdout(std::process::Stdio::piped()).spawn().unwrap();
        eventually("both run", || sandbox.exec("pidof sleep | wc -w") == "2\n");
        signal(child.id(), sent);
        child.wait().unwrap();
        eventually("its processes are gone", || sandbox.exec("pidof sleep || true").is_empty());
    }
}
