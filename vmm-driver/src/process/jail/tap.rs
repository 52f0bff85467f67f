//! The host's end of a guest's network card. Until an uplink is added, it leads nowhere.

use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use forkd_wire::boot::{GATEWAY_ADDRESS, GATEWAY_MAC, NETMASK, TAP};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use nix::sys::stat::Mode;

use super::{Identity, put};
use crate::Vmm;
use crate::process::spawn::Script;

/// Where QEMU finds the tap. Firecracker opens it by name.
pub(crate) const TAP_DESCRIPTOR: RawFd = 9;

/// Has the layout of `struct ifreq`.
#[repr(C, align(8))]
struct Request {
    name: [u8; 16],
    value: [u8; 24],
}

fn padded<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.iter_mut().zip(parts.iter().copied().flatten()).for_each(|(place, byte)| *place = *byte);
    bytes
}

fn ask(descriptor: &impl AsFd, request: libc::c_ulong, value: &[&[u8]]) -> nix::Result<()> {
    let mut argument = Request { name: padded(&[TAP.as_bytes()]), value: padded(value) };
    // SAFETY: each request that is passed here reads or writes one `struct ifreq`.
    Errno::result(unsafe { libc::ioctl(descriptor.as_fd().as_raw_fd(), request, &raw mut argument) })
        .map(drop)
}

pub(super) fn make(script: &mut Script, vmm: Vmm, owner: Identity) {
    // With forwarding on and no route, a connection is refused at once instead of timing out.
    script.attempt("", put("/proc/sys/net/ipv4/ip_forward", "1"));
    script.attempt("", put("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1"));
    script.step("make a tap with /dev/net/tun", move || {
        let tap = open(c"/dev/net/tun", OFlag::O_RDWR | OFlag::O_NONBLOCK, Mode::empty())?;
        ask(&tap, libc::TUNSETIFF, &[&(libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR).to_le_bytes()])?;

        let control = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
        let set =
            |request, to: Ipv4Addr| ask(&control, request, &[&libc::AF_INET.to_le_bytes(), &to.octets()]);
        ask(&control, libc::SIOCSIFHWADDR, &[&libc::ARPHRD_ETHER.to_le_bytes(), &GATEWAY_MAC])?;
        set(libc::SIOCSIFADDR, GATEWAY_ADDRESS)?;
        set(libc::SIOCSIFNETMASK, NETMASK)?;
        ask(&control, libc::SIOCSIFFLAGS, &[&libc::IFF_UP.to_le_bytes()])?;

        let tap = tap.as_raw_fd();
        // SAFETY: these calls take integers, and nothing owns the descriptor that is replaced.
        let kept = unsafe {
            if vmm == Vmm::Qemu {
                libc::dup2(tap, TAP_DESCRIPTOR)
            } else {
                Errno::result(libc::ioctl(tap, libc::TUNSETOWNER, libc::c_ulong::from(owner.get())))?;
                libc::ioctl(tap, libc::TUNSETPERSIST, 1 as libc::c_ulong)
            }
        };
        Errno::result(kept).map(drop)
    });
}
