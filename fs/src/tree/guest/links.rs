//! Keeps a guest's symbolic links inside its root.
//!
//! The host's kernel follows the links, so a target is shown only in one form: no more leading `..`
//! than the link is deep, and then names alone. Following such a link from a directory inside the
//! root ends inside it, whatever those names turn out to be.

/// The target to show for a link in the directory `dir`, given as names from the guest's root.
pub(super) fn confine(dir: &[Vec<u8>], target: &[u8]) -> Vec<u8> {
    let target = target.split(|byte| *byte == 0).next().unwrap_or_default();
    let steps = || target.split(|byte| *byte == b'/').filter(|step| !matches!(*step, b"" | b"."));
    let ups = steps().take_while(|step| *step == b"..").count();
    let absolute = target.starts_with(b"/");
    if !absolute && !target.is_empty() && ups <= dir.len() && steps().skip(ups).all(|step| step != b"..") {
        return target.to_vec();
    }

    let mut place: Vec<&[u8]> = if absolute { Vec::new() } else { dir.iter().map(Vec::as_slice).collect() };
    for step in steps() {
        if step == b".." {
            place.pop();
        } else {
            place.push(step)
        }
    }
    let shared = dir.iter().zip(&place).take_while(|(ours, theirs)| ours == theirs).count();
    let way: Vec<&[u8]> =
        std::iter::repeat_n(&b".."[..], dir.len() - shared).chain(place.drain(shared..)).collect();
    if way.is_empty() { b".".to_vec() } else { way.join(&b'/') }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn shown(dir: &str, target: &str) -> String {
        let dir: Vec<Vec<u8>> = dir.split_terminator('/').map(Into::into).collect();
        String::from_utf8(confine(&dir, target.as_bytes())).unwrap()
    }

    #[test]
    fn harmless_links_are_exact_and_others_keep_their_meaning() {
        assert_eq!(shown("a/b", "./../c//d/"), "./../c//d/");
        assert_eq!(shown("usr/bin", "/usr/lib/x"), "../lib/x");
        assert_eq!(shown("a", "../../../etc/passwd"), "../etc/passwd");
        assert_eq!(shown("a", "self/../../.."), "..");
        assert_eq!(shown("", "/"), ".");
        assert_eq!(shown("", "..\0x"), ".");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]
        #[test]
        fn no_target_leads_out(dir in "([ab]/){0,3}", target in r"(/|\.|\.\.|a|b|\x00){0,12}") {
            let shown = shown(&dir, &target);
            let steps: Vec<&str> = shown.split('/').filter(|step| !["", "."].contains(step)).collect();
            let ups = steps.iter().take_while(|step| **step == "..").count();
            prop_assert!(!shown.is_empty() && !shown.starts_with('/') && !shown.contains('\0'));
            prop_assert!(ups <= dir.matches('/').count() && !steps[ups..].contains(&".."));
        }
    }
}
