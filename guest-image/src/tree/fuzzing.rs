//! What `tests/fuzz` checks of the archive reader, whose types are private.

use super::{Limits, Tree};

/// Panics unless `input`, as layers one after another, is refused or gives a tree that reads back
/// from its own archive unchanged.
#[doc(hidden)]
pub fn fuzz_layers(mut input: &[u8]) {
    let spool = || tempfile::tempfile().expect("a temporary file");
    let mut stack = Tree::stack(spool(), Limits { content: 1 << 20, metadata: 1 << 20 });
    while !input.is_empty() {
        if stack.apply(&mut input).is_err() {
            return;
        }
    }
    let (tree, mut written, mut again) = (stack.finish(), Vec::new(), Vec::new());
    for path in tree.nodes.keys() {
        assert!(path.components().all(|part| matches!(part, std::path::Component::Normal(_))), "{path:?}");
        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
        assert!(parent.is_none_or(|parent| tree.nodes[parent].is_dir()), "{path:?}");
    }
    tree.write_tar(&mut written).expect("a tree can be written");
    let copy =
        Tree::from_tar(&mut &written[..], spool(), Limits::NONE).expect("what was written can be read");
    copy.write_tar(&mut again).expect("a tree can be written");
    assert!(written == again, "the tree changed on its way through an archive");
}
