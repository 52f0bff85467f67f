//! What a guest can reach, and what can reach it.

use std::io::{ErrorKind, Read};
use std::net::UdpSocket;

use nix::sys::socket::{getsockopt, setsockopt, sockopt};

use crate::support::{count_arrivals, echo, echo_datagram, in_lab, transit_addresses};

#[test]
fn public_is_the_internet_and_nothing_nearer() {
    in_lab(|lab, keeper| {
        let sandbox = keeper.sandbox("public");
        sandbox.jail.serve_echo();
        sandbox.expect(
            &["11.0.0.2:7", "11.0.0.3:8"],
            &["11.0.0.1:7", "10.9.0.1:7", "10.9.0.2:7", "192.0.0.1:7"],
        );
        echo_datagram(&sandbox.udp("11.0.0.2:7")).unwrap();
        for address in ["10.9.0.2:7", "11.0.0.1:7"] {
            let socket = sandbox.udp(address);
            socket.send(b"x").unwrap();
            assert_eq!(socket.recv(&mut [0]).unwrap_err().kind(), ErrorKind::HostUnreachable);
        }
        let rules = sandbox.jail.sh("nft list chain ip forkd permit");
        let link_local = rules.find("daddr 169.254.0.0/16 return").expect(&rules);
        assert!(link_local < rules.find("accept").unwrap(), "{rules}");

        // A port that the host publishes for a container is the host's too.
        lab.host.sh("nft 'add table nat; add chain nat pre { type nat hook prerouting priority -100; }
            add rule nat pre ip daddr 11.0.0.1 tcp dport 80 dnat to 10.9.0.2:7'");
        sandbox.expect(&[], &["11.0.0.1:80"]);
        keeper.sandbox("allow 11.0.0.1:80").expect(&["11.0.0.1:80"], &[]);
    });
}

#[test]
fn allow_takes_blocks_ports_and_the_host() {
    in_lab(|_, keeper| {
        let sandbox = keeper.sandbox("allow 11.0.0.2/31 10.9.0.2:7 11.0.0.1:8");
        sandbox.expect(
            &["11.0.0.2:7", "11.0.0.3:8", "10.9.0.2:7", "11.0.0.1:8"],
            &["11.0.0.4:7", "10.9.0.2:8", "10.9.0.3:7", "11.0.0.1:7"],
        );
        echo_datagram(&sandbox.udp("10.9.0.2:7")).unwrap();
        assert_eq!(echo_datagram(&sandbox.udp("10.9.0.2:8")).unwrap_err().kind(), ErrorKind::HostUnreachable);
    });
}

#[test]
fn a_guest_cannot_mark_its_own_packets_as_listed_and_no_mark_leaves_the_host() {
    in_lab(|lab, keeper| {
        let sandbox = keeper.sandbox("public allow 11.0.0.3");
        let socket = sandbox.udp("11.0.0.1:7");
        setsockopt(&socket, sockopt::Ipv4Tos, &4).unwrap();
        socket.send(b"x").unwrap();
        assert_eq!(socket.recv(&mut [0]).unwrap_err().kind(), ErrorKind::HostUnreachable);
        let marked = count_arrivals(&lab.internet, "ip dscp != 0");
        sandbox.expect(&["11.0.0.3:7"], &[]);
        assert_eq!(marked(), 0);
    });
}

#[test]
fn nothing_reaches_into_a_sandbox() {
    in_lab(|lab, keeper| {
        let (target, sibling) = (keeper.sandbox("allow 0.0.0.0/0"), keeper.sandbox("allow 0.0.0.0/0"));
        let address = format!("{}:7", transit_addresses(lab)[0]);
        target.guest.serve_echo();
        let arrived = count_arrivals(&target.guest, "th dport 7");
        let from_sibling = count_arrivals(&target.jail, "iifname uplink tcp dport 7");
        sibling.expect(&[], &[&address]);
        lab.host.sh(&format!(
            "ip route add 192.0.0.2 dev $(ip -o route get {} | cut -d' ' -f3)",
            transit_addresses(lab)[0]
        ));
        lab.internet.sh("ip route add default via 11.0.0.1");
        for namespace in [&lab.host, &lab.internet] {
            let socket = namespace.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
            socket.send_to(b"x", &address).unwrap();
        }
        target.expect(&["11.0.0.2:8"], &[]);
        assert_eq!((arrived(), from_sibling()), (0, 0));
    });
}

#[test]
fn forged_sources_ipv6_and_the_vmm_go_nowhere() {
    in_lab(|lab, keeper| {
        let sandbox = keeper.sandbox("allow 0.0.0.0/0");
        let arrived = count_arrivals(&lab.host, "udp dport 9");
        let transit = &transit_addresses(lab)[0];
        sandbox.guest.sh(&format!(
            "ip address add 192.0.0.3/32 dev eth0; ip address add {transit}/32 dev eth0
            ip address add fd00::2/64 dev eth0 nodad
            ip neighbour add fd00::1 lladdr 02:00:c0:00:00:01 dev eth0; ip route add default via fd00::1"
        ));
        let send = |from: &str, to: &str| UdpSocket::bind((from, 0)).unwrap().send_to(b"x", (to, 9));
        for (from, to) in [("192.0.0.3", "11.0.0.2"), (transit, "11.0.0.2"), ("fd00::2", "2001:db8::2")] {
            sandbox.guest.enter(|| send(from, to)).unwrap();
        }
        assert_eq!(
            sandbox.jail.enter(|| send("0.0.0.0", "11.0.0.2")).unwrap_err().kind(),
            ErrorKind::PermissionDenied
        );
        sandbox.guest.enter(|| send("192.0.0.2", "11.0.0.2")).unwrap();
        sandbox.expect(&["11.0.0.2:7"], &[]);
        assert_eq!(arrived(), 1);
        assert_eq!(sandbox.jail.sh("ip -6 route show dev uplink | grep -v ^multicast || true"), "");
    });
}

#[test]
fn a_new_policy_resets_what_it_forbids_and_keeps_the_rest() {
    in_lab(|_, keeper| {
        let mut sandbox = keeper.sandbox("allow 11.0.0.0/24 10.9.0.2");
        let [kept, mut private, mut host] =
            ["11.0.0.2:7", "10.9.0.2:7", "11.0.0.1:7"].map(|address| sandbox.dial(address).unwrap());
        let datagrams = sandbox.udp("10.9.0.2:7");
        echo_datagram(&datagrams).unwrap();
        [&kept, &private, &host].into_iter().for_each(|stream| echo(stream).unwrap());

        keeper.set_policy(&mut sandbox, "public");
        // These two only read, so they learn of it unasked.
        for stream in [&mut private, &mut host] {
            assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
        }
        assert_eq!(echo_datagram(&datagrams).unwrap_err().kind(), ErrorKind::HostUnreachable);
        echo(&kept).unwrap();

        keeper.set_policy(&mut sandbox, "none");
        assert_eq!((&kept).read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
        sandbox.expect(&[], &["11.0.0.2:7"]);
    });
}

#[test]
fn the_longest_policy_fits_one_transaction() {
    in_lab(|_, keeper| {
        let list: String = (1..=255).map(|port| format!(" 10.8.0.0/16:{port}")).collect();
        let mut sandbox = keeper.sandbox(&format!("public allow{list} 10.9.0.2:7"));
        keeper.set_policy(&mut sandbox, &format!("public allow{list} 10.9.0.2:8"));
        sandbox.expect(&["10.9.0.2:8"], &["10.9.0.2:7"]);
    });
}

#[test]
fn segments_fit_the_hosts_link() {
    in_lab(|lab, keeper| {
        lab.host.sh("ip link set wan mtu 1300");
        let sandbox = keeper.sandbox("public");
        let stream = sandbox.dial("11.0.0.2:7").unwrap();
        assert!(getsockopt(&stream, sockopt::TcpMaxSeg).unwrap() <= 1300 - 40);
        echo(&stream).unwrap();
    });
}

#[test]
fn one_guest_holds_a_bounded_share_of_the_hosts_tracker() {
    in_lab(|lab, keeper| {
        let (greedy, sibling) = (keeper.sandbox("public"), keeper.sandbox("public"));
        let transit = &transit_addresses(lab)[0];
        let flood = |ports: std::ops::Range<u16>| {
            let socket = greedy.guest.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
            ports.for_each(|port| drop(socket.send_to(b"x", ("11.0.0.2", port))));
            lab.host.sh("cat /proc/net/nf_conntrack").matches(&format!("src={transit} ")).count()
        };
        assert!((1000..4000).contains(&flood(10_000..15_000)));
        // Without the bound on the rate, the bound on the number is met in no time.
        greedy.jail.sh(&format!("nft insert rule ip forkd translate snat to {transit}"));
        assert!((4096..=4097).contains(&flood(20_000..25_000)));
        greedy.expect(&[], &["11.0.0.2:7"]);
        sibling.expect(&["11.0.0.2:7"], &[]);
        keeper.runtime.block_on(greedy.uplink.close());
        let left = lab.host.sh("cat /proc/net/nf_conntrack");
        assert!(!left.contains(&format!("src={transit} ")) && left.contains("dport=7 "), "{left}");
    });
}
