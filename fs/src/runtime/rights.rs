//! Who may do what to a snapshot or a sandbox, and changing that.

use std::sync::Arc;

use super::{Object, Runtime};
use crate::access::{Caller, Credentials, Handover, Ownership, Right};
use crate::error::{Result, error};
use crate::mounts;

impl Runtime {
    /// The group that new objects get.
    fn mount_group(&self) -> u32 {
        self.group.unwrap_or(mounts::owner().1)
    }

    /// The ownership of what `creator` makes.
    pub(super) fn private_to(&self, creator: Caller) -> Ownership {
        Ownership { uid: creator.uid, gid: self.mount_group(), mode: 0o700 }
    }

    /// The ownership of a tag that records none. It follows the mount's group.
    pub(crate) fn common_ownership(&self) -> Ownership {
        Ownership { uid: mounts::owner().0, gid: self.mount_group(), mode: 0o750 }
    }

    pub(crate) fn permit(&self, who: &Credentials, object: &Object, right: Right) -> Result<()> {
        let name = || self.family.lock().place(object.id()).map_or("it".into(), |(_, name)| name.to_string());
        object.ownership().check(who, right, name)
    }

    /// Fails unless the caller may make sandboxes and snapshots out of `source`.
    pub(crate) fn permit_fork(&self, who: &Credentials, source: &Object) -> Result<()> {
        let gid = self.mount_group();
        if !(who.caller.is_root() || who.caller.is_operator() || who.in_group(gid)) {
            return Err(error!(
                EACCES,
                "only root and the members of group {gid} may make sandboxes and snapshots; ask to be \
                 added to it, and log in again"
            ));
        }
        self.permit(who, source, Right::Read)
    }

    /// Changes an object's owner, group or mode. Its children keep their own.
    pub(crate) async fn hand_over(
        self: &Arc<Self>,
        who: &Credentials,
        object: &Object,
        handover: Handover,
    ) -> Result<()> {
        let who = who.pinned();
        match object {
            Object::Sandbox(sandbox) => {
                // Held throughout, so that no fork is admitted against the old counts.
                let family = self.family.lock();
                let old = object.ownership();
                let new = old.after(&who, handover)?;
                if new.uid != old.uid {
                    self.check_user_caps(&family, new.uid, 1, sandbox.claim())?;
                }
                *sandbox.ownership.lock() = new;
                drop(family);
                sandbox.save();
                Ok(())
            }
            Object::Snapshot(snapshot) => {
                // A refusal need not wait for a branch to be written.
                object.ownership().after(&who, handover)?;
                let common = self.common_ownership();
                self.edit_tag(snapshot, move |_, meta| {
                    let new = meta.ownership.unwrap_or(common).after(&who, handover)?;
                    meta.ownership = (new != common).then_some(new);
                    Ok(())
                })
                .await
            }
        }
    }
}
