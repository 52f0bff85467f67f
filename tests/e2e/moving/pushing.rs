//! `push` and `pull`.

use std::process::Command;

use super::packs::{noted_branch, stored_files};
use super::registry::Registry;
use crate::harness::*;

const UPLOAD: &str = "PUT /v2/team/app/blobs/";
const DOWNLOAD: &str = "GET /v2/team/app/blobs/";

#[test]
fn only_what_the_other_side_lacks_travels_even_after_an_interruption() {
    let (registry, other) = (Registry::start(), Host::new(&["--start-timeout", "5m"]));
    let (first, second) = (noted_branch("first"), noted_branch("second"));
    let push = |snapshot: &Dir, tag| {
        registry.logged_in(shared().forkd(&["push", snapshot.name(), &registry.reference(tag)]))
    };
    let pull = |tag| registry.logged_in(other.forkd(&["pull", &registry.reference(tag), tag]));
    assert_contains(&refuse(push(&first, "one").env("DOCKER_CONFIG", other.dir.path())), "your login");

    // The kernel, the initramfs, the modules, the root and two layers.
    let size = |blob: &serde_json::Value| blob["size"].as_i64().unwrap();
    registry.cut_after(24 << 20, false);
    refuse(&mut push(&first, "one"));
    registry.cut_after(i64::MAX, true);
    let again = messages(&mut push(&first, "one"));
    assert!(again.contains("of 6 parts") && !again.contains("sent 6") && !again.contains('\r'), "{again}");
    registry.requests("");
    assert_contains(&messages(&mut push(&second, "two")), "sent 1 of 6 parts");
    assert_eq!(registry.requests(UPLOAD).len(), 2, "the description and the diff");

    let mut inspect = Command::new("skopeo");
    inspect.args([
        "inspect",
        "--raw",
        "--tls-verify=false",
        &format!("docker://{}", registry.reference("one")),
    ]);
    let manifest: serde_json::Value =
        serde_json::from_str(&succeed(&mut registry.logged_in(inspect))).unwrap();
    let sizes: Vec<i64> = manifest["layers"].as_array().unwrap().iter().map(size).collect();
    registry.cut_after(sizes[..4].iter().sum::<i64>() + sizes[4] / 2, false);
    refuse(&mut pull("one"));
    assert_eq!(stored_files(&other), "");
    // This time it breaks once, and heals. Meanwhile gc must leave its files alone.
    let (pulling, stall) = registry.stall(pull("one"), sizes[4] / 2);
    succeed(&mut other.forkd(&["gc"]));
    drop(stall);
    assert_contains(&messages_in(&pulling.wait_with_output().unwrap()), "Fetched 2 of 6 parts");
    registry.requests("");
    assert_contains(&messages(&mut pull("two")), "Fetched 1 of 6 parts");
    assert_eq!(registry.requests(DOWNLOAD).len(), 2, "the description and the diff");
    for (tag, note) in [("one", "first\n"), ("two", "second\n")] {
        assert_eq!(succeed(&mut other.tag(tag).run(&["cat", "/note"])), note);
    }
    assert_contains(&messages(&mut pull("two")), "Already here");
    let bake = other.forkd(&["bake", "x", "--image", &registry.reference("two")]);
    assert_contains(&refuse(&mut registry.logged_in(bake)), "forkd pull");
}

#[test]
fn a_push_goes_in_chunks_through_a_proxy_that_limits_bodies() {
    let (registry, work) = (Registry::start(), tempfile::tempdir().unwrap());
    registry.limit_bodies(8 << 20);
    let name = registry.reference("one");
    assert_contains(
        &messages(&mut registry.logged_in(shared().forkd(&["push", tiny().name(), &name]))),
        "sent 5 of 5 parts",
    );
    assert!(registry.requests("PATCH /v2/team/app/blobs/").len() > 2);

    // skopeo checks each blob against its digest.
    let mut copy = Command::new("skopeo");
    copy.args([
        "--insecure-policy",
        "copy",
        "--quiet",
        "--src-tls-verify=false",
        &format!("docker://{name}"),
    ]);
    copy.arg(format!("dir:{}", work.path().display()));
    succeed(&mut registry.logged_in(copy));
}

#[test]
#[ignore = "soak: it waits minutes for a timeout"]
fn a_push_that_the_registry_stops_reading_starts_again() {
    let registry = Registry::start();
    let push = registry.logged_in(shared().forkd(&["push", tiny().name(), &registry.reference("one")]));
    let (pushing, _stall) = registry.stall(push, 24 << 20);
    assert_contains(&messages_in(&pushing.wait_with_output().unwrap()), "sent 5 of 5 parts");
}
