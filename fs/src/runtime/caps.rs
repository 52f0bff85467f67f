//! Caps on the number of sandboxes and on the memory that they claim, for the host and for each user.
//!
//! Each check takes the locked [`Family`]. Whoever passes one makes the claim before unlocking it, so
//! racing claims cannot pass a cap together.

use super::{Family, Runtime, Sandbox};
use crate::error::{Result, error};
use crate::units::format_size;

/// The figures behind a sandbox's claim, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    /// The RAM of its guest, or 0 while it has none.
    pub ram: u64,
    /// That of a guest which is being started in its place, or 0.
    pub incoming: u64,
    /// Its `memory` limit.
    pub limit: Option<u64>,
}

impl Claim {
    pub(super) fn bytes(self) -> u64 {
        self.ram.max(self.incoming).min(self.limit.unwrap_or(u64::MAX))
    }
}

impl Runtime {
    /// Changes what a sandbox claims, unless that would pass a cap.
    pub(super) fn change_claim(&self, sandbox: &Sandbox, change: impl Fn(&mut Claim)) -> Result<()> {
        let family = self.family.lock();
        let (mut new, owner) = (*sandbox.claim.lock(), sandbox.ownership.lock().uid);
        let old = new.bytes();
        change(&mut new);
        self.check_caps(&family, owner, 0, new.bytes().saturating_sub(old))?;
        change(&mut sandbox.claim.lock());
        Ok(())
    }

    /// Fails unless the user `owner` may have `sandboxes` more sandboxes, and claim `bytes` more.
    pub(super) fn check_caps(&self, family: &Family, owner: u32, sandboxes: usize, bytes: u64) -> Result<()> {
        self.check_user_caps(family, owner, sandboxes, bytes)?;
        self.check_host_caps(family, sandboxes, bytes)
    }

    pub(super) fn check_host_caps(&self, family: &Family, sandboxes: usize, bytes: u64) -> Result<()> {
        let (have, most) = (family.sandbox_count(), self.limits.max_sandboxes);
        if sandboxes > most.saturating_sub(have) {
            return Err(error!(
                EAGAIN,
                "{have} sandboxes exist, and {sandboxes} more would pass the limit of {most}; remove some, or \
                 mount with a higher --max-sandboxes"
            ));
        }
        let claimed = || family.sandboxes().map(|sandbox| sandbox.claim()).sum();
        match excess(self.limits.max_memory_bytes, claimed, bytes) {
            Some(excess) => Err(error!(
                EAGAIN,
                "this host's sandboxes {excess}; remove some, or mount with a higher --max-memory"
            )),
            None => Ok(()),
        }
    }

    /// The part of [`check_caps`](Self::check_caps) that a change of owner needs.
    pub(super) fn check_user_caps(
        &self,
        family: &Family,
        owner: u32,
        sandboxes: usize,
        bytes: u64,
    ) -> Result<()> {
        if owner == 0 {
            return Ok(());
        }
        let owned = || family.sandboxes().filter(|sandbox| sandbox.ownership.lock().uid == owner);
        if let Some((have, most)) = self.limits.user_sandboxes.map(|most| (owned().count(), most))
            && sandboxes > most.saturating_sub(have)
        {
            return Err(error!(
                EDQUOT,
                "uid {owner} has {have} sandboxes, and {sandboxes} more would pass the limit of {most}; remove \
                 some, or ask for a higher --user-sandboxes"
            ));
        }
        match excess(self.limits.user_memory_bytes, || owned().map(|sandbox| sandbox.claim()).sum(), bytes) {
            Some(excess) => Err(error!(
                EDQUOT,
                "the sandboxes of uid {owner} {excess}; remove some, or ask for a higher --user-memory"
            )),
            None => Ok(()),
        }
    }
}

/// The numbers, if `more` bytes would pass `cap`. `claimed` is called only if it can matter.
fn excess(cap: Option<u64>, claimed: impl FnOnce() -> u64, more: u64) -> Option<String> {
    let cap = cap.filter(|_| more > 0)?;
    let claimed = claimed();
    (more > cap.saturating_sub(claimed)).then(|| {
        let [claimed, more, cap] = [claimed, more, cap].map(format_size);
        format!("claim {claimed} of memory, and {more} more would pass the limit of {cap}")
    })
}
