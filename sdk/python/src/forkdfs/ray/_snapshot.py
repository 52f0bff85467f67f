"""What names a snapshot across nodes."""

from __future__ import annotations

import re
from dataclasses import dataclass


class ClusterError(Exception):
    """No node could do what was asked. The message gives each node's reason."""


@dataclass(frozen=True)
class Snapshot:
    """One snapshot, whatever its tag is on each node and wherever a registry's tag moves.

    `id` is that of its `info`. A node that lacks it pulls `reference`; without one, only nodes
    that have it run its tasks.
    """

    id: str
    reference: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch("[0-9a-f]{64}", self.id):
            raise ValueError(f"a snapshot's id is 64 hexadecimal digits, not {self.id!r}")
