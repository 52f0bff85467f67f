//! Forwarding on a host that had it off.
//!
//! Answers to sandboxes must be forwarded from whichever link they arrive on. It is turned on link by
//! link, because writing `ip_forward` resets other settings too. Each such link first gets a chain in a
//! guard table, which drops whatever else it would now forward.
//!
//! The guard is also the record of what to put back. All keepers share it and it has no owner, so a
//! keeper that is killed leaves the host guarded, and the last one to exit restores it.

use std::{fs, io};

use nix::errno::Errno;

use super::transit::{Block, LINK_PREFIX};
use crate::Step;
use crate::netlink::{Socket, unless};
use crate::nft::{Batch, Hook, Rule, Verdict, list};

const GUARD: &str = "forkd-forwarding";
const SETTINGS: &str = "/proc/sys/net/ipv4/conf";

/// Covers the links that the host has now. The caller's own table must exist already.
pub fn enable(socket: &Socket) -> io::Result<()> {
    if is_on("all")? {
        // Somebody has turned it on since the guard was made, and the guard would be in their way.
        let guarded = list::tables(socket)?.iter().any(|table| table == GUARD);
        return if guarded { delete_guard(socket) } else { Ok(()) };
    }
    let mut links = Vec::new();
    for entry in fs::read_dir(SETTINGS).step("list the host's links")? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let is_foreign = !["all", "default", "lo"].contains(&&*name) && !name.starts_with(LINK_PREFIX);
        if is_foreign && is_on(&name).is_ok_and(|on| !on) {
            links.push(name);
        }
    }
    guard_and_enable(socket, &links)
}

/// Puts all back, unless another keeper still has a table. The caller's own must be gone already.
pub fn restore(socket: &Socket) -> io::Result<()> {
    let in_use =
        || list::tables(socket).map(|tables| tables.iter().any(|name| Block::of_table(name).is_some()));
    let chains = list::chains(socket)?.into_iter();
    let links: Vec<_> = chains.filter(|chain| chain.table == GUARD).map(|chain| chain.name).collect();
    if links.is_empty() || in_use()? {
        return Ok(());
    }
    // If it is on for the whole host by now, somebody else wants it.
    if !is_on("all")? {
        links.iter().try_for_each(|link| set(link, "0"))?;
    }
    delete_guard(socket)?;
    // A keeper that started meanwhile may have found nothing to do.
    if in_use()? { guard_and_enable(socket, &links) } else { Ok(()) }
}

fn delete_guard(socket: &Socket) -> io::Result<()> {
    let mut batch = Batch::new(GUARD);
    batch.delete_table();
    unless(Errno::ENOENT, batch.commit(socket))
}

fn guard_and_enable(socket: &Socket, links: &[String]) -> io::Result<()> {
    if links.is_empty() {
        return Ok(());
    }
    let mut batch = Batch::new(GUARD);
    batch.add_table();
    for link in links {
        let others = Rule::new().arrives_on(link).leaves_elsewhere_than(&format!("{LINK_PREFIX}*"));
        batch.add_hook(link, Hook::Forward, []);
        batch.replace_rules(link, [others.then(Verdict::Drop)]);
    }
    batch.commit(socket).step("guard the host's forwarding")?;
    links.iter().try_for_each(|link| set(link, "1"))
}

fn is_on(link: &str) -> io::Result<bool> {
    let path = format!("{SETTINGS}/{link}/forwarding");
    Ok(fs::read_to_string(&path).step(format_args!("read {path}"))?.trim() != "0")
}

fn set(link: &str, value: &str) -> io::Result<()> {
    let path = format!("{SETTINGS}/{link}/forwarding");
    unless(Errno::ENOENT, fs::write(&path, value)).step(format_args!("write {path}"))
}
