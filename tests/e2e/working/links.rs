//! No symbolic link that a guest makes leads out of `root/`.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::support::on_host;
use crate::harness::{Dir, eventually, tiny};

/// A host directory with `file`, which has a namesake at the same path in the guest.
fn outside(sandbox: &Dir) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("file"), "host\n").unwrap();
    sandbox.ctl(&format!("env OUT={}\nenv UP={}", dir.path().display(), "../".repeat(20)));
    sandbox.exec("mkdir -p $OUT /w/a/b; echo guest >$OUT/file");
    dir
}

fn assert_untouched(dir: &Path) {
    assert_eq!(fs::read_to_string(dir.join("file")).unwrap(), "host\n");
    assert_eq!(fs::read_dir(dir).unwrap().count(), 1);
}

#[test]
fn links_resolve_as_they_do_in_the_guest() {
    let sandbox = tiny().fork();
    let outside = outside(&sandbox);
    sandbox.exec(
        "set -e; cd /w
        ln -s $OUT absolute; ln -s $UP$OUT climbing; ln -s absolute chained; ln -s / a/b/top
        ln -s a/b/top/$UP$OUT through; ln -s /proc/1/root$OUT magic; ln -s ../../..$OUT a/b/exact
        ln -s loop loop; ln -s ../../ctl ctl; ln -s ../.. parent",
    );
    for link in ["absolute", "climbing", "chained", "through", "magic", "a/b/exact"] {
        assert_eq!(sandbox.read(&format!("root/w/{link}/file")), "guest\n", "{link}");
        sandbox.write(&format!("root/w/{link}/{}", link.replace('/', "-")), "");
    }
    assert_eq!(sandbox.exec("ls $OUT | wc -l"), "7\n");
    assert_eq!(fs::read_link(sandbox.join("root/usr/bin/env")).unwrap(), Path::new("../../bin/env"));

    // A link that fitted its depth is moved to where it would climb too far.
    let script = r#"
        cd "$S/root/w"
        fails cat loop 2>/dev/null; test ! -e ctl; test parent -ef "$S/root"
        cat a/b/exact/file; mv a/b ../b; cat ../b/exact/file
        ln -P ../b/exact ../linked; cat ../linked/file
        "$S/run" mv /b/exact /exact; cat ../exact/file"#;
    assert_eq!(on_host(&sandbox, script), "guest\n".repeat(4));
    assert_untouched(outside.path());
}

#[test]
fn links_that_change_during_a_walk_lead_nowhere_else() {
    let sandbox = tiny().fork();
    let outside = outside(&sandbox);
    let swapper = sandbox.new_job("swapper");
    // Its output keeps the host from reusing earlier answers.
    swapper.write(
        "exec",
        "cd /w; mkdir dir; echo guest >dir/file; ln -s $OUT absolute; ln -s $UP$OUT climbing
        while :; do for one in dir absolute climbing; do mv -T $one a/b/x; echo; mv -T a/b/x $one; done; done",
    );
    let (place, mut found) = (sandbox.join("root/w/a/b/x"), 0);
    eventually("the walks overlap many swaps", || {
        for _ in 0..5 {
            // Any step may fail, since what it works on keeps vanishing.
            let read = fs::read_to_string(place.join("file"));
            found += read.map_or(0, |contents| {
                assert_eq!(contents, "guest\n");
                1
            });
            let _ = fs::write(place.join("planted"), "");
        }
        found >= 10 && swapper.info()["stdout_bytes"].as_u64() >= Some(15)
    });
    let copy = r#"cp -rL "$S/root/w" copy 2>/dev/null || true; test -d copy/a; fails grep -r host copy"#;
    on_host(&sandbox, copy);
    assert_eq!(swapper.state(), "running");
    assert_untouched(outside.path());
}
