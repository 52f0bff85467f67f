//! Other firewalls on the host. A packet must pass every table, so ours cannot overrule them.

use std::process::Command;
use std::{fs, io};

use super::transit::LINK_PREFIX;
use crate::netlink::Socket;
use crate::nft::IPV4;
use crate::nft::list::{self, Chain};

/// The family of tables that see both IPv4 and IPv6.
const INET: u8 = 1;

/// One line, with the fix, for each firewall that would drop what sandboxes send. A table that has a
/// rule about their links is taken to be fixed. It changes nothing, and sees nothing without root.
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
        let rules = list::rules(&socket, chain.family, &chain.table)?;
        let drops =
            chain.drops_by_default || rules.iter().any(|rule| rule.chain == chain.name && rule.refuses_all());
        if drops && !rules.iter().any(|rule| rule.mentions(LINK_PREFIX)) {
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
    let refusals = ["-P FORWARD DROP", "-A FORWARD -j DROP", "-A FORWARD -j REJECT"];
    let drops = listing.lines().any(|line| refusals.iter().any(|refusal| line.starts_with(refusal)));
    (drops && !listing.contains(LINK_PREFIX)).then(|| {
        format!("chain FORWARD of {program} drops forwarded packets; run: {}", iptables_fix(program))
    })
}
