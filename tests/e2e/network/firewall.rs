//! Another firewall on the host, which drops what forkd forwards.

use super::support::*;
use crate::harness::*;

/// How to set each up and take it down. Each drops by default, as under Docker and ufw, and accepts input
/// from sandboxes, which is no help.
const FIREWALLS: [(&str, &str); 3] = [
    (
        "nft 'add table inet wall
            add chain inet wall through { type filter hook forward priority 0; policy drop; }
            add chain inet wall in { type filter hook input priority 0; }
            add rule inet wall in iifname \"fkd*\" accept'",
        "nft delete table inet wall",
    ),
    (
        "iptables -P FORWARD DROP; iptables -A INPUT -i fkd+ -j ACCEPT",
        "iptables -P FORWARD ACCEPT; iptables -F",
    ),
    (
        "iptables-legacy -P FORWARD DROP; iptables-legacy -A INPUT -i fkd+ -j ACCEPT",
        "iptables-legacy -P FORWARD ACCEPT; iptables-legacy -F",
    ),
];

/// What setting `net` adds to `error`.
fn warnings(dir: &Dir, policy: &str) -> String {
    let before = dir.read("error").len();
    dir.ctl(&format!("net {policy}"));
    dir.read("error").split_off(before)
}

#[test]
fn net_warns_of_a_firewall_that_drops_forwarded_packets() {
    require_root();
    let lab = new_lab();
    lab.enter(|| {
        let host = Host::new(&MOUNT_OPTIONS);
        let snapshot = host.bake_tiny("tiny", &[]);
        let sandbox = snapshot.fork();
        for (set_up, take_down) in FIREWALLS {
            assert_eq!(warnings(&sandbox, "public"), "");
            lab.host.sh(set_up);
            assert_eq!(warnings(&sandbox, "none"), "");
            assert_contains(&warnings(&snapshot, "public"), "drops forwarded packets");
            let warning = warnings(&sandbox, "allow www.test");
            assert_contains(&warning, "net: the policy is set, but chain");
            assert_contains(&sandbox.read("ctl"), "net allow www.test\n");

            lab.host.sh(warning.split_once("run: ").unwrap().1);
            expect(&sandbox, &[("www.test:7", "open")]);
            assert_eq!(warnings(&sandbox, "public"), "");
            lab.host.sh(take_down);
        }

        // A fix may be in a chain of the user's, as Docker and ufw want.
        for program in ["iptables", "iptables-legacy"] {
            lab.host.sh(&format!(
                "{program} -P FORWARD DROP; {program} -N USER; {program} -A FORWARD -j USER
                {program} -A USER -i fkd+ -j ACCEPT; {program} -A USER -o fkd+ -j ACCEPT"
            ));
            assert_eq!(warnings(&sandbox, "public"), "");
        }
        expect(&sandbox, &[("www.test:7", "open")]);

        lab.host.sh("iptables -F USER");
        let mut bake = host.forkd(&["bake", "layer", "--from", "tiny", "--run", "true"]);
        bake.env_remove("FORKD_BAKE_NET");
        assert_contains(&messages(&mut bake), "drops forwarded packets; run: iptables -I FORWARD");
    });
}
