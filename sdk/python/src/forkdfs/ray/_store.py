"""The snapshots of the node that this process is on."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ._snapshot import ClusterError, Snapshot

# Tags of snapshots on their way in or out. They do not last, so nothing is forked from them.
TRANSIT = "ray-transit-"
INCOMING = f"{TRANSIT}in"


def pulled_tag(snapshot_id: str) -> str:
    return f"ray-{snapshot_id[:32]}"


class Store:
    """Any failure of the tree or of `forkd` is a `ClusterError`."""

    def __init__(self) -> None:
        self.root = Path(os.environ.get("FORKD_ROOT") or "/forkd")

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ClusterError(f"cannot use forkd at {self.root}: {error}") from error

    def processes(self) -> tuple[int, int]:
        """The pids of the daemon and the keeper. A leased sandbox outlasts neither."""
        with self._reaching():
            status = json.loads((self.root / ".status").read_bytes())
        return status["pid"], status["keeper_pid"]

    def id_of(self, tag: str) -> str | None:
        """None unless the tag is ready, and this user may read it."""
        with self._reaching(), contextlib.suppress(FileNotFoundError, PermissionError):
            info = json.loads((self.root / tag / "info").read_bytes())
            return str(info["id"]) if info["state"] == "ready" else None
        return None

    def find(self, snapshot_id: str) -> str | None:
        """A tag that the snapshot has here."""
        if self.id_of(pulled_tag(snapshot_id)) == snapshot_id:
            return pulled_tag(snapshot_id)
        with self._reaching():
            tags = sorted(os.listdir(self.root))
        lasting = (tag for tag in tags if not tag.startswith((".", TRANSIT)))
        return next((tag for tag in lasting if self.id_of(tag) == snapshot_id), None)

    def provide(self, snapshot: Snapshot) -> str:
        """A tag of the snapshot, which is pulled if it has none."""
        if tag := self.find(snapshot.id):
            return tag
        if snapshot.reference is None:
            raise ClusterError("it lacks the snapshot, which has no reference to pull")
        with self._turn() as lock:
            if tag := self.find(snapshot.id):
                return tag
            if self._pull(snapshot.reference, lock) != snapshot.id:
                raise ClusterError(
                    f"it lacks the snapshot, and {snapshot.reference} now names another; "
                    "a reference with a digest never moves"
                )
        return pulled_tag(snapshot.id)

    def pull(self, reference: str) -> Snapshot:
        """What the reference names now."""
        with self._turn() as lock:
            return Snapshot(self._pull(reference, lock), reference)

    def evict(self, snapshot_id: str) -> None:
        """Drops the tag that a pull gave the snapshot, and no other."""
        with self._turn(), contextlib.suppress(FileNotFoundError):
            (self.root / pulled_tag(snapshot_id)).rmdir()

    def forkd(self, command: str, *arguments: str, holding: tuple[int, ...] = ()) -> str:
        with self._reaching():
            done = subprocess.run(
                ["forkd", command, "--", *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                pass_fds=holding,
                check=False,
            )
        if done.returncode:
            # Progress comes first, and the cause last.
            lines = done.stderr.strip().splitlines()
            raise ClusterError(lines[-1] if lines else f"forkd ended with {done.returncode}")
        return done.stdout.strip()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[int]:
        """One pull at a time on a node, so that not even a base that two share travels twice."""
        with self._reaching():
            lock = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                # A worker that was killed may have left a finished pull.
                self._keep_incoming()
                yield lock
            finally:
                os.close(lock)

    def _pull(self, reference: str, lock: int) -> str:
        # If this worker is killed the pull goes on, and must keep the others waiting.
        self.forkd("pull", reference, INCOMING, holding=(lock,))
        if snapshot_id := self._keep_incoming():
            return snapshot_id
        raise ClusterError(f"{self.root / INCOMING} was removed as soon as it was pulled")

    def _keep_incoming(self) -> str | None:
        """Names what was pulled after its id, which only the finished pull tells."""
        if snapshot_id := self.id_of(INCOMING):
            kept = self.root / pulled_tag(snapshot_id)
            if kept.exists():
                (self.root / INCOMING).rmdir()
            else:
                (self.root / INCOMING).rename(kept)
        return snapshot_id
