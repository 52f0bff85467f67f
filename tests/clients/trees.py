"""Private trees, each with a store of its own."""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("FORKD_TEST_BINARY", PROJECT / "target/release/forkd")).resolve()
# Only there so that a hang fails instead of lasting for ever.
PATIENCE = 180


class Tree:
    def __init__(self, directory):
        self.root = directory / "tree"
        self.store = directory / "store"
        self.env = os.environ | {
            "PATH": f"{BINARY.parent}:{os.environ['PATH']}",
            "FORKD_ROOT": str(self.root),
            "FORKD_STORE": str(self.store),
            "FORKD_VMM": os.environ.get("FORKD_TEST_VMM", "qemu"),
            # `bake --run` would otherwise set up NAT on this machine.
            "FORKD_BAKE_NET": "none",
        }

    def forkd(self, *arguments):
        """Runs a command that must succeed, and gives its stdout."""
        done = subprocess.run(
            [BINARY, *arguments], env=self.env, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def children(self, tag):
        return sorted(os.listdir(self.root / tag / "children"))


@contextlib.contextmanager
def mounted(*options):
    with tempfile.TemporaryDirectory(prefix="forkd-test-") as directory:
        tree = Tree(Path(directory))
        tree.forkd("mount", "--start-timeout", "5m", *options)
        try:
            yield tree
        finally:
            tree.forkd("umount")


def eventually(what, holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, f"it never happened: {what}"
        time.sleep(0.02)
