//! The tags of snapshots that forkd makes only to save time.

use crate::Name;

/// For a step of a Dockerfile. 32 hex digits follow.
pub const STEP_PREFIX: &str = "_step-";
/// For a copy of a directory that `run --here` has sent. 16 hex digits, a hyphen and a number follow.
pub const COPY_PREFIX: &str = "_here-";

impl Name {
    /// Whether this is the tag of a cached step or copy. Lists for people leave those out.
    pub fn is_cache(&self) -> bool {
        let is_hex =
            |text: &str, length| text.len() == length && text.bytes().all(|it| it.is_ascii_hexdigit());
        let step = self.as_str().strip_prefix(STEP_PREFIX);
        let copy = self.as_str().strip_prefix(COPY_PREFIX).and_then(|rest| rest.split_once('-'));
        step.is_some_and(|digest| is_hex(digest, 32))
            || copy
                .is_some_and(|(digest, generation)| is_hex(digest, 16) && generation.parse::<u32>().is_ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_tag_that_only_begins_alike_is_no_cache() {
        let is_cache = |tag: &str| tag.parse::<Name>().unwrap().is_cache();
        assert!(is_cache("_step-0825f1092e902f983223b557379bd9f3") && is_cache("_here-0825f1092e902f98-12"));
        for tag in ["_step-1", "_step-", "_here-and-now", "_here-0825f1092e902f98", "py311"] {
            assert!(!is_cache(tag), "{tag}");
        }
    }
}
