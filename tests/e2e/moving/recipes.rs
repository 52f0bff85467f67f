//! `--copy`, `--secret` and `--replace`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use crate::harness::*;

#[test]
fn files_are_copied_a_secret_is_not_stored_and_a_name_is_replaced() {
    let host = Host::new(&["--start-timeout", "5m"]);
    let source = host.dir.path().join("my: src");
    fs::create_dir_all(source.join("sub")).unwrap();
    fs::write(source.join("sub/tool"), "#!/bin/sh\necho copied\n").unwrap();
    fs::set_permissions(source.join("sub/tool"), Permissions::from_mode(0o750)).unwrap();
    fs::write(source.join("large"), vec![7; 3 << 20]).unwrap();
    symlink("sub/tool", source.join("link")).unwrap();
    let (root, secret) = (busybox_root(host.dir.path()), unique("a-secret-that-is-stored-nowhere-"));
    symlink("bin", root.join("sbin")).unwrap();
    let copy = |from: &str, to: &str| format!("--copy={}{from}:{to}", source.display());

    let mut bake =
        host.forkd(&["bake", "t", "--memory=256M", "--secret=TOKEN", "--rootfs", root.to_str().unwrap()]);
    bake.args([
        copy("", "/srv/app"),
        copy("/sub/tool", "/sbin"),
        "--run=tool >/note; echo ${#TOKEN} >>/note".into(),
    ]);
    assert_contains(&refuse(&mut bake), "no such variable");
    succeed(bake.env("TOKEN", &secret));
    let mode = || fs::metadata(host.tag("t").path.clone()).unwrap().permissions().mode();
    let (old, baked_mode) = (host.tag("t").fork(), mode());
    let found = old.exec("cat /note; cd /srv/app; ./link; stat -c '%a %u' sub/tool; wc -c <large; readlink /sbin; echo ${TOKEN-none}");
    assert_eq!(found, format!("copied\n{}\ncopied\n750 0\n{}\nbin\nnone\n", secret.len(), 3 << 20));
    let grep = Command::new("grep").args(["-rlaF", &secret]).arg(&host.store).output().unwrap();
    assert_eq!((grep.status.code(), text(&grep.stdout)), (Some(1), String::new()));

    for (options, cause) in [
        (&["t", "--from=t"][..], "--replace"),
        (&["u", "--from=t", "--secret=HOME"], "memory is stored"),
        (&["u", "--from=t", "--copy=/bin/sh:relative"], "absolute path"),
        (&["u", "--from=t", "--copy=/no/such:/a"], "/no/such"),
        (&["t", "--from=t", "--replace", "--run=exit 3"], "status 3"),
    ] {
        assert_contains(&refuse(host.forkd(&["bake"]).args(options)), cause);
    }
    assert_eq!(host.tag("t").info()["depth"], 0);
    host.bake("t", &["--from=t", "--replace", &copy("/sub", "/opt/new/"), "--run=/opt/new/tool >/note"]);
    assert_eq!(host.tag("t").fork().exec("cat /note"), "copied\n");
    assert_eq!(old.exec("wc -l </note"), "2\n");
    assert_eq!(host.status()["snapshots"], 1);
    host.tag("t").ctl("timeout 1h");
    assert_eq!(mode(), baked_mode);
}

#[test]
#[ignore = "soak: it writes 5 GB"]
fn five_gigabytes_bake_and_run_in_a_guest_of_two() {
    let fill =
        "head -c 50000000 /dev/urandom >/seed; for i in $(seq 99); do (echo $i; cat /seed) >/part$i; done";
    let snapshot = shared().bake_tiny(&unique("large"), &["--memory", "2G", "--run", fill]).owned();
    let sandbox = snapshot.fork();
    // BusyBox's `wc` counts in 32 bits.
    let read_all = "tail -n +2 /part99 | cmp - /seed
        for file in /seed /part*; do total=$((total + $(dd bs=1M <$file | wc -c))); done; echo $total";
    assert_eq!(sandbox.exec(read_all), "5000000288\n");
    assert_eq!(sandbox.info()["memory_bytes"], 2u64 << 30);
}
