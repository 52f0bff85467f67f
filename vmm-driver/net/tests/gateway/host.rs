//! What changes on the host, and for how long.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use forkd_net::{Gateway, firewall_obstacles};

use crate::support::{Keeper, PATIENCE, count_arrivals, in_lab, transit_addresses};

#[test]
fn the_host_is_untouched_before_and_restored_after() {
    in_lab(|lab, keeper| {
        let before = lab.host_state();
        assert_eq!((Gateway::check(), firewall_obstacles()), (Ok(()), vec![]));
        assert_eq!(lab.host_state(), before);

        let [closed, dropped, left] = ["public"; 3].map(|policy| keeper.sandbox(policy));
        keeper.runtime.block_on(closed.uplink.close());
        assert_eq!(transit_addresses(lab).len(), 2);
        drop(dropped.uplink);
        let start = Instant::now();
        while transit_addresses(lab).len() > 1 {
            assert!(start.elapsed() < PATIENCE, "the dropped uplink's link stays");
            std::thread::sleep(Duration::from_millis(10));
        }
        left.expect(&["11.0.0.2:7"], &[]);
        keeper.close();
        assert_eq!(lab.host_state(), before);
        assert!(keeper.connect(&closed.jail, "public").is_err());
    });
}

#[test]
fn a_failed_connect_leaves_no_link() {
    in_lab(|lab, keeper| {
        let error = keeper.connect(&crate::lab::Namespace::new(), "public").err().unwrap();
        assert!(error.to_string().starts_with("cannot "), "{error}");
        assert!(!lab.host.sh("ip link").contains("fkd"));
    });
}

#[test]
fn a_namespace_can_be_connected_again() {
    in_lab(|_, keeper| {
        let mut sandbox = keeper.sandbox("public");
        keeper.runtime.block_on(sandbox.uplink.close());
        sandbox.uplink = keeper.connect(&sandbox.jail, "allow 10.9.0.2").unwrap();
        sandbox.expect(&["10.9.0.2:7"], &["11.0.0.2:7"]);
    });
}

#[test]
fn the_host_does_not_become_a_router() {
    in_lab(|lab, keeper| {
        let sandbox = keeper.sandbox("allow 10.9.0.2");
        lab.internet.sh("ip route add 10.9.0.0/24 via 11.0.0.1");
        let (at_host, beyond) =
            (count_arrivals(&lab.host, "udp dport 9"), count_arrivals(&lab.private, "udp dport 9"));
        lab.internet.enter(|| UdpSocket::bind("0.0.0.0:0")?.send_to(b"x", "10.9.0.2:9")).unwrap();
        sandbox.expect(&["10.9.0.2:7"], &[]);
        assert_eq!((at_host(), beyond()), (1, 0));
    });
}

#[test]
fn a_host_that_routes_goes_on_routing() {
    in_lab(|lab, keeper| {
        lab.host.sh("echo 1 >/proc/sys/net/ipv4/ip_forward");
        let before = lab.host_state();
        keeper.sandbox("public").expect(&["11.0.0.2:7"], &[]);
        assert_eq!(lab.host.sh("nft list tables"), "table ip forkd-f800\n");
        keeper.close();
        assert_eq!(lab.host_state(), before);
    });
}

#[test]
fn forwarding_that_somebody_turns_on_later_is_left_to_them() {
    in_lab(|lab, keeper| {
        let _first = keeper.sandbox("public");
        lab.host.sh("echo 1 >/proc/sys/net/ipv4/ip_forward");
        let _second = keeper.sandbox("public");
        assert_eq!(lab.host.sh("nft list tables"), "table ip forkd-f800\n");
        keeper.close();
        assert_eq!(lab.host.sh("cat /proc/sys/net/ipv4/conf/wan/forwarding"), "1\n");
    });
}

#[test]
fn keepers_share_a_host_and_avoid_its_networks() {
    in_lab(|lab, first| {
        lab.host.sh("ip route add 248.0.9.0/24 dev lan");
        let (before, second) = (lab.host_state(), Keeper::new());
        let (one, two) = (first.sandbox("public"), second.sandbox("allow 0.0.0.0/0"));
        assert_eq!(transit_addresses(lab), ["248.1.0.1", "248.2.0.1"]);
        one.expect(&["11.0.0.2:7"], &[]);
        two.expect(&["11.0.0.2:7"], &["248.1.0.1:7"]);
        first.close();
        two.expect(&["11.0.0.2:7"], &[]);
        second.close();
        assert_eq!(lab.host_state(), before);
    });
}

#[test]
fn each_obstacle_comes_with_a_fix_that_works() {
    let chain =
        "nft add table inet wall; nft 'add chain inet wall through { type filter hook forward priority 0;";
    for firewall in [
        format!("{chain} policy drop; }}'"),
        format!("{chain} }}; add rule inet wall through counter reject'"),
        "iptables -P FORWARD DROP".into(),
        "iptables-legacy -P FORWARD DROP".into(),
    ] {
        in_lab(|lab, keeper| {
            let sandbox = keeper.sandbox("public");
            assert_eq!(firewall_obstacles(), [""; 0]);
            lab.host.sh(&firewall);
            let [obstacle] = &firewall_obstacles()[..] else {
                panic!("{firewall}: {:?}", firewall_obstacles())
            };
            lab.host.sh(obstacle.split_once("run: ").unwrap().1);
            assert_eq!(firewall_obstacles(), [""; 0]);
            sandbox.expect(&["11.0.0.2:7"], &[]);
        });
    }
}
