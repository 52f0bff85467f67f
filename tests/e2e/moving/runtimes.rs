//! `bake --runtime`.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::harness::*;

/// Puts this machine's Node.js into the root `$1`.
const ADD_NODE: &str = r#"
    node=$(node -p process.execPath)
    cp "$node" "$1/bin/node"
    cp -L --parents $(ldd "$node" | grep -o '/[^ ]*') "$1"
    for part in acorn acorn-walk cjs-module-lexer undici; do
        [ ! -e /usr/share/nodejs/$part ] || cp -rL --parents /usr/share/nodejs/$part "$1"
    done
    find "$1" -exec touch -hd @1700000000 {} +"#;

#[test]
fn node_keeps_its_variables_through_errors_timeouts_and_forks() {
    let root = busybox_root(shared().dir.path());
    succeed(Command::new("sh").args(["-ec", ADD_NODE, "sh"]).arg(&root));
    let options = [
        "--rootfs",
        root.to_str().unwrap(),
        "--memory=512M",
        "--runtime=node",
        "--warm=let n = 6; Math.random()",
    ];
    let snapshot = shared().bake(&unique("node"), &options).owned();
    let (sandbox, sibling) = (snapshot.fork(), snapshot.fork());
    assert_eq!(sandbox.eval("console.log('é'); ({ product: n * 7 })"), "é\n{ product: 42 }\n");
    let draw = "[Math.random(), require('crypto').randomUUID()].join(' ')";
    let (ours, theirs) = (sandbox.eval(draw), sibling.eval(draw));
    assert!(ours.split(' ').zip(theirs.split(' ')).all(|(ours, theirs)| ours != theirs), "{ours} {theirs}");
    assert_eq!(
        sandbox.eval("const late = await new Promise((done) => setTimeout(done, 5, 'ok')); late"),
        "'ok'\n"
    );

    for (code, status, complaint) in
        [("null.x", 1, "TypeError"), ("let n", 1, "SyntaxError"), ("process.exit(7)", 7, "")]
    {
        sandbox.write("eval", code);
        assert_eq!(sandbox.exit(), status, "{code}");
        assert_contains(&sandbox.read("stderr"), complaint);
    }
    for endless in ["for (;;);", "new Promise(() => {})"] {
        sandbox.write("eval", format!("console.log('begun'); {endless}"));
        eventually("it has begun", || sandbox.join("stdout").metadata().unwrap().len() > 0);
        sandbox.ctl("kill INT");
        assert_eq!(sandbox.exit(), 130, "{endless}");
    }
    sandbox.ctl("cd /etc\nenv A=b");
    assert_eq!(sandbox.eval("n++; [process.cwd(), process.env.A, late].join()"), "'/etc,b,ok'\n");
    assert_eq!(sandbox.fork().eval("n"), "7\n");

    let mut run = sandbox.run(&["--eval", "await require('stream/consumers').text(process.stdin)"]);
    let mut run = run.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    run.stdin.take().unwrap().write_all(b"piped").unwrap();
    assert_eq!(text(&run.wait_with_output().unwrap().stdout), "'piped'\n");
}

/// BusyBox with the runtime `/calculator`, which runs the shell code `prelude` before it is ready.
fn root_with_calculator(host: &Host, prelude: &str) -> PathBuf {
    let script = r#"trap '' INT; echo ready >&3
        while read -r verb length <&3; do
            text=$(dd bs=1 count="$length" <&3 2>/dev/null)
            case $verb in eval) echo $((text)); echo done 0 >&3 ;; reseed) echo reseeded >&3 ;; esac
        done"#;
    let root = busybox_root(host.dir.path());
    std::fs::write(root.join("calculator"), format!("#!/bin/sh\n{prelude}\n{script}\n")).unwrap();
    succeed(Command::new("chmod").arg("+x").arg(root.join("calculator")));
    root
}

#[test]
fn a_runtime_of_ones_own_needs_only_the_protocol() {
    let root = root_with_calculator(shared(), "");
    let options =
        ["--rootfs", root.to_str().unwrap(), "--memory=256M", "--runtime=/calculator", "--warm=x = 6"];
    assert_eq!(shared().bake(&unique("own"), &options).owned().fork().eval("x * 7"), "42\n");
    assert_contains(
        &refuse(&mut shared().forkd(&["bake", "x", "--rootfs=/", "--runtime=ruby"])),
        "absolute path",
    );
}

#[test]
#[ignore = "soak: it waits out the start timeout"]
fn a_bake_says_that_it_is_waiting_for_a_slow_runtime() {
    let host = Host::new(&["--start-timeout=60s"]);
    let root = root_with_calculator(&host, "sleep 65");
    let mut bake = host.forkd(&["bake", "slow", "--memory=256M", "--runtime=/calculator", "--rootfs"]);
    assert_contains(&messages(bake.arg(root)), "the interpreter (see --runtime) has not answered in 60s");
    assert_eq!(host.tag("slow").fork().eval("6 * 7"), "42\n");
}
