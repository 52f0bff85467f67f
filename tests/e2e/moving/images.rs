//! `bake --image`, with images made by umoci and skopeo.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::registry::{PASSWORD, Registry};
use crate::harness::*;

/// Adds three layers to the root in `$1`, as the tag `app` of the layout `layout`. `expected` is what umoci makes of it.
const BUILD: &str = r#"
    umoci() { command umoci "$@" >/dev/null; }
    layer() {
        umoci unpack $rootless --image layout:app bundle
        (cd bundle/rootfs && eval "$1")
        umoci repack --image layout:app bundle
        rm -rf bundle
    }
    [ "$(id -u)" = 0 ] || rootless=--rootless
    umoci init --layout layout
    umoci new --image layout:app
    layer 'cp -a "$1"/. .; mkdir -p data/old data/gone; echo 1 >data/old/a; echo 2 >data/gone/b; echo 3 >data/file'
    layer 'rm -r data/gone data/file; echo 4 >data/linked; ln data/linked data/twin; ln -s /data/twin data/link
        mkdir data/file; chmod 4711 data/linked; [ -n "$rootless" ] || chown 12:34 data/linked data/file
        python3 -c "import os; os.setxattr(\"data/twin\", \"user.note\", b\"kept\")"'
    mkdir new && echo 5 >new/c
    umoci insert $rootless --opaque --image layout:app new /data/old
    umoci config --image layout:app --config.env 'GREETING=a = b' --config.env PATH=/data:/bin:/usr/bin \
        --config.workingdir /made/for/it --config.user nobody
    umoci unpack $rootless --image layout:app expected
"#;

/// What must be the same in the guest and in umoci's tree.
const LISTING: &str = "cd data; for f in $(find . | sort); do stat -c '%N %F %a' $f; \
    [ ! -f $f -o -L $f ] || echo $(stat -c %h $f) $(cat $f); done";

fn build(dir: &Path, root: &Path) -> PathBuf {
    let script = BUILD.replace("\"$1\"/.", "\"$root\"/.");
    succeed(Command::new("sh").args(["-ec", &script]).env("root", root).current_dir(dir));
    dir.join("layout")
}

fn skopeo(arguments: &[&str]) -> Command {
    let mut command = Command::new("skopeo");
    command.args(["--insecure-policy", "copy", "--quiet", "--dest-tls-verify=false"]).args(arguments);
    command
}

/// Adds the tag `multi`: an index in which `app` comes after a build for another machine.
const ADD_INDEX: &str = r#"
import hashlib, json
top = json.load(open("index.json"))
app = top["manifests"][0]
builds = [dict(app, annotations={}, platform=dict(os="linux", architecture=kind)) for kind in ("arm64", "amd64")]
builds[0].update(top["manifests"][1], annotations={})
kind = "application/vnd.oci.image.index.v1+json"
text = json.dumps(dict(schemaVersion=2, mediaType=kind, manifests=builds)).encode()
digest = hashlib.sha256(text).hexdigest()
open("blobs/sha256/" + digest, "wb").write(text)
name = {"org.opencontainers.image.ref.name": "multi"}
top["manifests"].append(dict(mediaType=kind, digest="sha256:" + digest, size=len(text), annotations=name))
json.dump(top, open("index.json", "w"))
"#;

#[test]
fn an_image_from_a_registry_has_the_files_and_settings_that_umoci_finds() {
    let (registry, work) = (Registry::start(), tempfile::tempdir().unwrap());
    let layout = build(work.path(), &busybox_root(work.path()));
    let image = format!("{}:app", layout.display());
    succeed(Command::new("umoci").args([
        "config",
        "--image",
        &image,
        "--tag",
        "arm",
        "--architecture",
        "arm64",
    ]));
    succeed(Command::new("python3").args(["-c", ADD_INDEX]).current_dir(&layout));
    let (from, name) = (format!("oci:{}:multi", layout.display()), registry.reference("multi"));
    succeed(&mut registry.logged_in(skopeo(&["--all", &from, &format!("docker://{name}")])));

    let tag = unique("image");
    let bake = || shared().forkd(&["bake", &tag, "--image", &name, "--memory", "256M", "--replace"]);
    assert_contains(&refuse(bake().env("DOCKER_CONFIG", work.path())), "your login");
    // In the middle of the first layer.
    registry.cut_after(300_000, true);
    let said = text(&registry.logged_in(bake()).output().unwrap().stderr);
    let sandbox = shared().tag(&tag).owned();
    assert!(said.contains("Baked") && !said.contains(PASSWORD), "{said}");

    let child = sandbox.fork();
    assert_eq!(
        child.exec("echo $GREETING $PATH; pwd; id -un"),
        "a = b /data:/bin:/usr/bin\n/made/for/it\nnobody\n"
    );
    let mut listing = Command::new("/bin/busybox");
    listing.args(["sh", "-c", &LISTING.replace("stat ", "/bin/busybox stat ")]).env("LC_ALL", "C");
    let expected = succeed(listing.current_dir(work.path().join("expected/rootfs")));
    assert!(
        expected.contains("old/c") && !expected.contains("old/a") && !expected.contains("gone"),
        "{expected}"
    );
    assert_eq!(succeed(&mut child.run(&["--user", "root", "--cd", "/", "-c", LISTING])), expected);
    let owner = if nix::unistd::geteuid().is_root() { "12:34\n" } else { "0:0\n" };
    assert_eq!(child.exec("stat -c %u:%g /data/twin /data/file"), owner.repeat(2));

    registry.requests("");
    let said = text(&registry.logged_in(bake()).output().unwrap().stderr);
    assert!(said.contains("Baked"), "{said}");
    assert_eq!(registry.requests("GET /v2/team/app/blobs/"), [""; 0]);
    assert_eq!(
        child.exec("cat /data/link 2>&1 || true").lines().count(),
        1,
        "a child of the replaced snapshot runs on"
    );
    assert_contains(
        &refuse(&mut shared().forkd(&["bake", "x", "--image", &format!("oci:{}:arm", layout.display())])),
        "linux/arm64",
    );
    assert_contains(
        &refuse(&mut registry.logged_in(shared().forkd(&[
            "bake",
            "x",
            "--image",
            &registry.reference("none"),
        ]))),
        "no such name or tag",
    );
}

#[test]
fn every_form_on_disk_gives_the_same_root_and_damage_is_named() {
    let work = tempfile::tempdir().unwrap();
    let layout = build(work.path(), &busybox_root(work.path()));
    let cache = forkd_image::Cache::open(&work.path().join("cache")).unwrap();
    let (from, at) =
        (format!("oci:{}:app", layout.display()), |name: &str| work.path().join(name).display().to_string());
    let listing = |name: &str| {
        let (root, defaults) = cache.container_root(name, &|_| {}).unwrap();
        assert_eq!(defaults.user.as_deref(), Some("nobody"));
        (
            succeed(Command::new("unsquashfs").args(["-lln", "-UTC"]).arg(&root))
                .replace("squashfs-root", ""),
            root,
        )
    };
    let files = |listing: &str| listing.lines().skip(1).map(str::to_owned).collect::<Vec<_>>();
    let (expected, root) = listing(&from);
    succeed(Command::new("unsquashfs").args(["-user-xattrs", "-d", &at("out")]).arg(root).arg("data/twin"));
    let attribute = "import os, sys; print(os.getxattr(sys.argv[1], 'user.note'))";
    assert_eq!(succeed(Command::new("python3").args(["-c", attribute, &at("out/data/twin")])), "b'kept'\n");
    for (to, options) in [
        (format!("oci:{}:z", at("zstd")), &["--dest-compress-format", "zstd", "--dest-compress"][..]),
        (format!("oci-archive:{}", at("oci.tar")), &[]),
        (format!("docker-archive:{}:app:1", at("saved.tar")), &[]),
    ] {
        succeed(&mut skopeo(&[options, &[&from, &to]].concat()));
        assert_eq!(files(&listing(&to).0), files(&expected), "{to}");
    }

    let blobs = fs::read_dir(layout.join("blobs/sha256")).unwrap().map(|entry| entry.unwrap().path());
    let largest = blobs.max_by_key(|blob| blob.metadata().unwrap().len()).unwrap();
    let (whole, cache) =
        (fs::read(&largest).unwrap(), forkd_image::Cache::open(&work.path().join("other")).unwrap());
    // The fifth byte of gzip is part of a time, which no checksum of its own covers.
    let altered = [&whole[..4], &[whole[4] ^ 1], &whole[5..]].concat();
    // Another archive, in a format whose decoder stops before its input does.
    let mut other =
        Command::new("sh").args(["-c", "tar c new | lz4"]).current_dir(&work).output().unwrap().stdout;
    other.resize(whole.len(), 0);
    let mismatch = "does not match its digest";
    for (bytes, cause) in [(&whole[..whole.len() / 2], "truncated"), (&altered, mismatch), (&other, mismatch)]
    {
        fs::write(&largest, bytes).unwrap();
        assert_contains(&cache.container_root(&from, &|_| {}).unwrap_err().to_string(), cause);
    }
    assert_eq!(succeed(Command::new("find").arg(cache.dir()).args(["-name", "*.squashfs"])), "");
}

#[test]
fn an_image_with_no_shell_boots_and_a_bomb_is_refused() {
    let work = tempfile::tempdir().unwrap();
    let script = "umoci init --layout layout; umoci new --image layout:app; umoci insert --rootless --image layout:app /bin/busybox /echo
        truncate -s 2G zeros; tar -cSf bomb.tar zeros; umoci raw add-layer --image layout:app --tag bomb bomb.tar";
    succeed(Command::new("sh").args(["-ec", script]).current_dir(&work));
    let image = |tag| format!("oci:{}/layout:{tag}", work.path().display());
    assert_contains(
        &refuse(&mut shared().forkd(&["bake", "x", "--image", &image("bomb")])),
        "come to more than",
    );
    let snapshot = shared().bake(&unique("bare"), &["--image", &image("app"), "--memory", "256M"]).owned();
    assert_eq!(succeed(&mut snapshot.run(&["/echo", "hello"])), "hello\n");
}

#[test]
#[ignore = "soak: it repacks a whole Debian root"]
fn a_debian_image_boots() {
    let work = tempfile::tempdir().unwrap();
    let packages = ["python3".into(), "python3-numpy".into()];
    let squashfs = forkd_image::Cache::open_default().unwrap().debian_root(&packages, &|_| {}).unwrap();
    succeed(
        Command::new("unsquashfs").args(["-no-exit-code", "-d"]).arg(work.path().join("root")).arg(squashfs),
    );
    let image = format!("oci:{}:app", build(work.path(), &work.path().join("root")).display());
    let snapshot = shared().bake(&unique("debian"), &["--image", &image, "--warm", "import numpy"]).owned();
    assert_eq!(succeed(&mut snapshot.run(&["--eval", "int(numpy.arange(5).sum())"])), "10\n");
}
