//! `doctor` and `quickstart`.

use serde_json::Value;

use super::support::{processes_in, run_dir};
use crate::harness::{Host, assert_contains, eventually, shared, succeed, text};

fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).expect(name)
}

#[test]
fn doctor_passes_a_host_that_works() {
    let report: Value = serde_json::from_str(&succeed(&mut shared().forkd(&["doctor", "--json"]))).unwrap();
    assert_eq!(report["ok"], true);
    assert_contains(check(&report, "tree")["detail"].as_str().unwrap(), "mounted at");
    let table = succeed(&mut shared().forkd(&["doctor"]));
    for check in report["checks"].as_array().unwrap() {
        assert_contains(&table, check["name"].as_str().unwrap());
        assert_eq!(check["fix"].is_null(), check["status"] == "ok", "{check}");
    }
}

#[test]
fn doctor_gives_a_fix_for_each_problem() {
    let host = Host::unmounted();
    std::fs::write(&host.root, "in the way").unwrap();
    let output = host.forkd(&["doctor", "--json"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((&report["ok"], &check(&report, "tree")["status"]), (&false.into(), &"fail".into()));
    let table = text(&host.forkd(&["doctor"]).output().unwrap().stdout);
    assert_contains(&table, &format!("fix: {}", check(&report, "tree")["fix"].as_str().unwrap()));
    assert!(!host.store.exists());
}

#[test]
fn the_quickstart_starts_from_nothing_and_reuses_its_work() {
    let host = Host::unmounted();
    let mut snapshots = Vec::new();
    for progress in ["Booting", "Reusing the snapshot py311"] {
        let output = host.forkd(&["quickstart"]).output().unwrap();
        let (said, noted) = (text(&output.stdout), text(&output.stderr));
        assert!(output.status.success(), "{said}{noted}");
        assert_contains(&noted, progress);
        assert_eq!(said.matches("[0.0, 0.0, 0.0, 0.0, 0.0]").count(), 10, "{said}");
        assert_contains(&said, &format!("mkdir {}/py311/children/", host.root.display()));
        snapshots.push((host.tag("py311").info()["id"].clone(), host.status()["pid"].clone()));
        eventually("only the keeper and a standby are left", || {
            host.tag("py311").info()["standby"] == true && processes_in(&run_dir(&host)).len() == 2
        });
        assert_eq!(host.tag("py311").list("children"), [""; 0]);
    }
    assert_eq!(snapshots[0], snapshots[1]);
}
