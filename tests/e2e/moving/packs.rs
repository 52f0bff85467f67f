//! `pack` and `unpack`.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::harness::*;

/// A branch of `tiny` whose `/note` says `note`.
pub fn noted_branch(note: &str) -> Dir {
    let (source, tag) = (tiny().fork(), unique("moved"));
    source.exec(&format!("echo {note} >/note"));
    source.ctl(&format!("cd /etc\nenv TOKEN=hunter2\nbranch {tag}"));
    shared().tag(&tag).owned()
}

pub fn stored_files(host: &Host) -> String {
    succeed(
        Command::new("find").args(["layers", "blobs", "tags", "tmp", "-type", "f"]).current_dir(&host.store),
    )
}

fn shell(dir: &Path, script: &str) -> String {
    succeed(Command::new("sh").args(["-ec", script]).current_dir(dir))
}

#[test]
fn a_pack_forks_in_another_store_and_a_bad_one_changes_nothing() {
    let (branch, other) = (noted_branch("travelled"), Host::new(&["--start-timeout", "5m"]));
    let (dir, pack) = (other.dir.path(), other.dir.path().join("good"));
    let said = text(&shared().forkd(&["pack", branch.name()]).arg(&pack).output().unwrap().stderr);
    assert!(said.contains("Packed") && said.contains("TOKEN"), "{said}");
    shell(dir, "zstd -dq good -o good.tar; tar -tf good.tar >names; mkdir x; tar -xf good.tar -C x");
    let description = fs::read_to_string(dir.join("x/snapshot.json")).unwrap();
    assert!(!description.contains("hunter2") && !description.contains(shared().store.to_str().unwrap()));

    // Each makes the pack `bad`. Those that change a file put it back.
    let repack = |change: &str, undo: &str| {
        format!("cd x; {change}; tar -cf - -T ../names | zstd -1qfo ../bad; {undo}")
    };
    let describe = |edit: &str| {
        format!("sed '{edit}' x/snapshot.json >snapshot.json; tar -cf - snapshot.json | zstd -qfo bad")
    };
    for (script, cause) in [
        ("head -c 5000000 good >bad".into(), "cannot receive"),
        ("head -c -2 good >bad".into(), "cannot"),
        ("echo text >bad".into(), "no pack"),
        (describe("s/x/x/"), "is missing"),
        (describe(r#"s/"format":1/"format":2/"#), "upgrade forkd"),
        (describe(r#"s/"vmm_version":"[^"]*"/"vmm_version":"99.0"/"#), "99.0"),
        (describe(r#"s/"name":"moved/"name":"..\/moved/"#), "malformed"),
        (describe(r#"s/"bytes":[0-9]*/"bytes":900000000000000/"#), "free"),
        ("tar -cf - -C x -P --transform 's,^,../,' snapshot.json | zstd -qfo bad".into(), "../snapshot.json"),
        (
            "ln -sf /etc/passwd snapshot.json; tar -cf - snapshot.json | zstd -qfo bad; rm snapshot.json"
                .into(),
            "should be",
        ),
        (
            repack(
                "top=$(tail -1 ../names); cp $top ../kept; echo damage | dd of=$top bs=1 seek=9 conv=notrunc 2>&1",
                "cp ../kept $top",
            ),
            "does not match",
        ),
    ] {
        shell(dir, &script);
        assert_contains(&refuse(other.forkd(&["unpack"]).arg(dir.join("bad"))), cause);
        assert_eq!(stored_files(&other), "", "{script}");
    }

    succeed(other.forkd(&["unpack", "-", "here"]).stdin(fs::File::open(&pack).unwrap()));
    let snapshot = other.tag("here");
    assert_eq!(snapshot.info()["id"], branch.info()["id"]);
    assert_eq!(snapshot.fork().exec("cat /note; pwd; echo ${TOKEN-none}"), "travelled\n/etc\nnone\n");
    succeed(other.forkd(&["unpack"]).arg(&pack).arg("here"));
    snapshot.fork().ctl("branch taken");
    assert_contains(&refuse(other.forkd(&["unpack"]).arg(&pack).arg("taken")), "exists, and differs");
    succeed(&mut other.forkd(&["fsck"]));
}
