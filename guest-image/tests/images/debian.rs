//! Roots from Debian's packages.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::thread;

use forkd_image::{Cache, Error, Progress};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::support::*;

fn root(packages: &[&str], progress: Progress) -> Result<PathBuf, Error> {
    let packages: Vec<_> = packages.iter().map(|name| name.to_string()).collect();
    Cache::open_default()?.debian_root(&packages, progress)
}

fn python_root() -> PathBuf {
    root(&["python3", "python3-numpy"], &quiet).unwrap()
}

#[test]
fn a_root_has_its_packages_and_nothing_of_the_host() {
    let image = python_root();
    let files = list(&image);
    assert_eq!(files[""], "drwxr-xr-x 0/0");
    assert_eq!(files["tmp"], "drwxrwxrwt 0/0");
    assert_eq!(files["usr/bin/passwd"], "-rwsr-xr-x 0/0");
    assert_eq!(files["etc/shadow"], "-rw-r----- 0/42");
    assert_eq!(files["dev/null"], "crw-rw-rw- 0/0 1,3");
    assert_eq!(files["usr/bin/python3"], "lrwxrwxrwx 0/0 python3.11");
    assert!(files.contains_key("usr/bin/apt-get"));
    assert!(files.contains_key("usr/lib/python3/dist-packages/numpy/__init__.py"));
    assert_eq!(cat(&image, "etc/hostname"), b"forkd\n");
    assert_eq!(cat(&image, "etc/resolv.conf"), b"");

    let unwanted = ["usr/share/doc/", "usr/share/man/", "var/lib/apt/lists/", "var/cache/apt/"];
    for (path, _) in files.iter().filter(|(_, attributes)| attributes.starts_with('-')) {
        let kept = path.ends_with("/copyright") || path.ends_with("/lock");
        assert!(kept || !unwanted.iter().any(|dir| path.starts_with(dir)), "{path}");
    }
}

#[test]
fn compiled_python_matches_its_source() {
    let scratch = Scratch::new();
    let packages = ["usr/lib/python3.11/json", "usr/lib/python3/dist-packages/numpy/linalg"];
    extract(&python_root(), &scratch.path("out"), &packages);
    for package in packages.map(|package| scratch.path("out").join(package)) {
        let source = package.join("__init__.py").metadata().unwrap();
        let compiled = fs::read(package.join("__pycache__/__init__.cpython-311.pyc")).unwrap();
        let stamp = [0, u32::try_from(source.mtime()).unwrap(), u32::try_from(source.size()).unwrap()];
        assert_eq!(compiled[4..16], stamp.map(u32::to_le_bytes).concat());
    }
}

#[test]
fn a_hit_needs_no_tool_and_ignores_order_and_repeats() {
    let cache = Cache::open_default().unwrap();
    if is_child() {
        assert!(root(&["python3-numpy", "python3", "python3"], &no_work).unwrap().is_file());
        let kernel = cache.debian_kernel(&no_work).unwrap();
        return assert!(kernel.image.is_file());
    }
    python_root();
    cache.debian_kernel(&quiet).unwrap();
    assert_passes(rerun().env("PATH", "/nonexistent"));
}

#[test]
fn only_package_names_are_accepted() {
    for name in
        ["", "a", "--help", "-o", "a b", "a,b", "Vim", "vim-", "vim=1", "./a.deb", "?essential", "a\nb"]
    {
        assert!(matches!(root(&["python3", name], &no_work), Err(Error::BadPackage(bad)) if bad == name));
    }
}

#[test]
fn an_unknown_package_is_named() {
    let scratch = Scratch::new();
    // As a regular expression, it would match `busybox-static`.
    let error = scratch.cache.debian_root(&["busybox.static".into()], &quiet).unwrap_err();
    assert_contains(error, "Unable to locate package busybox.static");
    scratch.assert_cache_is_empty();
}

#[test]
fn a_mirror_must_be_a_plain_url() {
    if is_child() {
        return assert!(matches!(root(&[], &no_work), Err(Error::BadMirror)));
    }
    for url in
        ["--help", "-", "http://", "deb [trusted=yes] http://127.0.0.1 x", "http://me:secret@127.0.0.1"]
    {
        assert_passes(rerun().env("FORKD_DEBIAN_MIRROR", url));
    }
}

/// Answers every request, one a connection, with a release file that nobody signed.
fn serve_unsigned(listener: TcpListener) {
    for stream in listener.incoming().flatten() {
        let mut request = BufReader::new(&stream).lines().map_while(Result::ok);
        let wants_release = request.next().is_some_and(|line| line.contains("/Release "));
        request.find(String::is_empty);
        let (status, body) =
            if wants_release { ("200 OK", "Codename: bookworm\n") } else { ("404 Not Found", "") };
        let length = body.len();
        let _ = write!(
            &stream,
            "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}"
        );
    }
}

fn local_mirror() -> (TcpListener, [(&'static str, String); 2]) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/debian", listener.local_addr().unwrap());
    (listener, [("FORKD_DEBIAN_MIRROR", url), ("no_proxy", "127.0.0.1".into())])
}

#[test]
fn another_mirror_is_another_key_and_must_be_signed() {
    if is_child() {
        assert_contains(root(&["python3", "python3-numpy"], &quiet).unwrap_err(), "is not signed");
        return assert_contains(
            Cache::open_default().unwrap().debian_kernel(&quiet).unwrap_err(),
            "is not signed",
        );
    }
    python_root();
    Cache::open_default().unwrap().debian_kernel(&quiet).unwrap();
    let (listener, variables) = local_mirror();
    thread::spawn(|| serve_unsigned(listener));
    assert_passes(rerun().envs(variables));
}

/// Whether the process behind a `/proc` directory is gone or goes within ten seconds.
fn ends(process: &Path) -> bool {
    let pid = process.file_name().and_then(|name| Pid::from_raw(name.to_str()?.parse().ok()?)).unwrap();
    pidfd_open(pid, PidfdFlags::empty()).map_or(true, |pidfd| {
        let patience = Timespec { tv_sec: 10, tv_nsec: 0 };
        poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&patience)).unwrap() == 1
    })
}

#[test]
fn a_killed_build_takes_its_helpers_along_and_is_cleared_by_the_next() {
    if is_child() {
        return assert_contains(root(&[], &quiet).unwrap_err(), "is not signed");
    }
    let scratch = Scratch::new();
    let tmp = tempfile::tempdir().unwrap();
    fs::set_permissions(tmp.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let (listener, variables) = local_mirror();
    let mut build = rerun();
    build.envs(variables).env("FORKD_CACHE", scratch.cache.dir()).env("TMPDIR", tmp.path());

    let mut victim = build.stdout(Stdio::null()).spawn().unwrap();
    let (mut download, _) = listener.accept().unwrap();
    download.read_exact(&mut [0]).unwrap();
    let mut helpers = children(Path::new("/proc"));
    helpers.retain(|process| {
        let environment = fs::read(process.join("environ")).unwrap_or_default();
        String::from_utf8_lossy(&environment).contains(tmp.path().to_str().unwrap())
    });
    assert!(helpers.len() > 1);
    victim.kill().unwrap();
    victim.wait().unwrap();
    for helper in helpers {
        assert!(ends(&helper), "{helper:?} outlived the build");
    }
    assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains(tmp.path().to_str().unwrap()));
    assert_eq!(children(tmp.path()).len(), 1);

    thread::spawn(|| serve_unsigned(listener));
    assert_passes(build.stdout(Stdio::piped()));
    assert!(children(tmp.path()).is_empty());
    scratch.assert_cache_is_empty();
}
