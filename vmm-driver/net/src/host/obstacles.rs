//! Other firewalls on the host. A packet must pass every table, so ours cannot overrule them.

use std::collections::HashSet;
use std::process::Command;
use std::{fs, io};

use super::transit::LINK_PREFIX;
use crate::netlink::{Socket, byte};
use crate::nft::IPV4;
use crate::nft::list::{self, Chain};

/// The family of tables that see both IPv4 and IPv6.
const INET: u8 = byte(libc::NFPROTO_INET);

/// What matters here of a rule, of nftables or of legacy iptables.
struct Rule<'a> {
    chain: &'a str,
    /// The chain that it passes packets on to.
    target: Option<&'a str>,
    names_our_links: bool,
    refuses_all: bool,
}

/// Whether the chain `start` drops what sandboxes send. A rule about their links is taken to fix that, if
/// forwarded packets can come to it: one that only accepts input, as for a mirror on the host, does not.
fn blocks(start: &str, drops_by_default: bool, rules: &[Rule<'_>]) -> bool {
    if !drops_by_default && !rules.iter().any(|rule| rule.chain == start && rule.refuses_all) {
        return false;
    }
    let (mut seen, mut pending) = (HashSet::from([start]), vec![start]);
    while let Some(chain) = pending.pop() {
        for rule in rules.iter().filter(|rule| rule.chain == chain) {
            if rule.names_our_links {
                return false;
            }
            pending.extend(rule.target.filter(|target| seen.insert(target)));
        }
    }
    true
}

/// One line, with the fix, for each firewall that would drop what sandboxes send. It changes nothing, and
/// sees nothing without root.
pub fn firewall_obstacles() -> Vec<String> {
    let mut obstacles = match in_nftables() {
        Ok(obstacles) => obstacles,
        // `Gateway::check` reports this.
        Err(_) if super::check().is_err() => Vec::new(),
        Err(error) => vec![format!("cannot read the host's firewall: {error}; see `nft list ruleset`")],
    };
    obstacles.extend(in_legacy_iptables());
    obstacles
}

fn in_nftables() -> io::Result<Vec<String>> {
    let socket = Socket::netfilter()?;
    let mut obstacles = Vec::new();
    let chains = list::chains(&socket)?;
    for chain in chains.iter().filter(|chain| chain.sees_forwarding && [IPV4, INET].contains(&chain.family)) {
        let listed = list::rules(&socket, chain.family, &chain.table)?;
        let rules = listed.iter().map(|rule| Rule {
            chain: &rule.chain,
            target: rule.target(),
            names_our_links: rule.mentions(LINK_PREFIX),
            refuses_all: rule.refuses_all(),
        });
        if blocks(&chain.name, chain.drops_by_default, &rules.collect::<Vec<_>>()) {
            obstacles.push(describe(chain));
        }
    }
    Ok(obstacles)
}

fn describe(Chain { family, table, name, .. }: &Chain) -> String {
    let family = if *family == INET { "inet" } else { "ip" };
    let fix = match (family, table.as_str(), name.as_str()) {
        ("ip", "filter", "FORWARD") => iptables_fix("iptables"),
        (_, "firewalld", _) => format!(
            "firewall-cmd --permanent --zone=trusted --add-interface={LINK_PREFIX}+ && firewall-cmd --reload"
        ),
        _ => {
            let accept =
                |side| format!("insert rule {family} {table} {name} {side} \"{LINK_PREFIX}*\" accept");
            format!("nft '{}; {}'", accept("iifname"), accept("oifname"))
        }
    };
    format!("chain {name} of table {family} {table} drops forwarded packets; run: {fix}")
}

fn iptables_fix(program: &str) -> String {
    let accept = |side| format!("{program} -I FORWARD {side} {LINK_PREFIX}+ -j ACCEPT");
    format!("{} && {}", accept("-i"), accept("-o"))
}

fn in_legacy_iptables() -> Option<String> {
    // Asking for a table that does not exist would create it.
    let tables = fs::read_to_string("/proc/thread-self/net/ip_tables_names").ok()?;
    tables.lines().find(|&table| table == "filter")?;
    ["iptables-legacy", "/usr/sbin/iptables-legacy", "iptables"].into_iter().find_map(|program| {
        let listing = Command::new(program).args(["-w", "2", "-S"]).output().ok()?;
        Some(legacy_obstacle(program, &String::from_utf8_lossy(&listing.stdout)))
    })?
}

fn legacy_obstacle(program: &str, listing: &str) -> Option<String> {
    let appended = listing.lines().filter_map(|line| line.strip_prefix("-A ")?.split_once(' '));
    let rules = appended.map(|(chain, rest)| Rule {
        chain,
        target: rest.split(' ').skip_while(|word| !["-j", "-g"].contains(word)).nth(1),
        names_our_links: rest.contains(LINK_PREFIX),
        refuses_all: rest == "-j DROP" || rest.starts_with("-j REJECT"),
    });
    let drops_by_default = listing.lines().any(|line| line == "-P FORWARD DROP");
    blocks("FORWARD", drops_by_default, &rules.collect::<Vec<_>>()).then(|| {
        format!("chain FORWARD of {program} drops forwarded packets; run: {}", iptables_fix(program))
    })
}
