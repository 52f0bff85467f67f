//! The daemon tells a service manager when the tree is usable.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use crate::harness::{Host, assert_contains, eventually, refuse, text};

#[test]
fn readiness_is_notified_once_the_tree_is_usable() {
    let host = Host::unmounted();
    let path = host.dir.path().join("notify").display().to_string();
    let addresses = [
        (path.clone(), SocketAddr::from_pathname(&path)),
        (format!("@{path}"), SocketAddr::from_abstract_name(&path)),
    ];
    for (name, address) in addresses {
        let manager = UnixDatagram::bind_addr(&address.unwrap()).unwrap();
        manager.set_read_timeout(Some(Duration::from_secs(180))).unwrap();
        let mut daemon = host.forkd(&["mount", "--foreground"]).env("NOTIFY_SOCKET", name).spawn().unwrap();
        let mut message = [0; 64];
        let length = manager.recv(&mut message).unwrap();
        assert_eq!(&message[..length], b"READY=1\n");
        assert_eq!(host.status()["pid"], daemon.id());
        host.umount();
        assert!(daemon.wait().unwrap().success());
    }
}

#[test]
fn a_failed_mount_notifies_nothing() {
    let host = Host::unmounted();
    let path = host.dir.path().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    std::fs::write(&host.root, "").unwrap();
    assert_contains(&refuse(host.forkd(&["mount", "--foreground"]).env("NOTIFY_SOCKET", path)), "is a file");
    manager.set_nonblocking(true).unwrap();
    assert_eq!(manager.recv(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[test]
fn a_missing_service_manager_costs_only_a_warning() {
    let host = Host::unmounted();
    let log = host.dir.path().join("log");
    let mut mount = host.forkd(&["mount", "--foreground"]);
    mount.env("NOTIFY_SOCKET", host.dir.path().join("absent")).stderr(std::fs::File::create(&log).unwrap());
    let mut daemon = mount.spawn().unwrap();
    eventually("it warns", || text(&std::fs::read(&log).unwrap()).contains("cannot report readiness"));
    assert_eq!(host.status()["pid"], daemon.id());
    host.umount();
    assert!(daemon.wait().unwrap().success());
}
