//! The network of `forkd bake`.

use super::support::*;

#[test]
fn run_is_public_and_the_snapshot_is_not() {
    on_site(|_| {
        let sandbox = busybox().fork();
        assert_eq!(sandbox.exec("cat /baked"), "open\nrefused\nrefused\n");
        expect(&sandbox, &[("11.0.0.2:7", "unreachable")]);
    });
}

#[test]
fn net_chooses_what_run_reaches() {
    on_site(|site| {
        let run = format!("{} >/baked", probe(&TRIED_IN_BAKE));
        let options = ["--net", "allow mirror.test:7", "--run", &run];
        let base = site.host.bake_tiny("mirrored", &options).owned();
        let layer =
            site.host.bake("layered", &[&["--from", busybox().name()], &options[..]].concat()).owned();
        for snapshot in [base, layer] {
            let sandbox = snapshot.fork();
            assert_eq!(sandbox.exec("cat /baked"), "unknown\nopen\nrefused\n");
            expect(&sandbox, &[("10.9.0.2:7", "unreachable")]);
        }
    });
}
