"""What `get_info` and `Sandbox.list` give."""

import errno
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from enum import Enum
from pathlib import Path

from . import _tree
from ._job import METADATA
from ._place import Place, walk
from .errors import InvalidArgumentException, SandboxException, SandboxNotFoundException


class SandboxState(str, Enum):
    RUNNING = "running"
    PAUSED = "paused"
    FAILED = "failed"


STATES = {
    "paused": SandboxState.PAUSED,
    "hibernated": SandboxState.PAUSED,
    "failed": SandboxState.FAILED,
}


@dataclass
class SandboxInfo:
    sandbox_id: str
    template_id: str | None
    name: str | None
    metadata: dict[str, str]
    started_at: datetime
    end_at: datetime | None
    state: SandboxState
    cpu_count: int | None
    memory_mb: int | None
    """Like `cpu_count`, None while no guest runs."""


@dataclass
class SandboxQuery:
    metadata: dict[str, str] | None = None
    state: list[SandboxState] | None = None
    started_after: datetime | None = None
    template: str | None = None


def metadata_line(metadata: Mapping[str, str] | None) -> str:
    if not metadata:
        return f"unenv {METADATA}"
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise InvalidArgumentException("the keys and values of metadata must be str")
    return _tree.env_lines({METADATA: json.dumps(dict(metadata))})[0]


def moment(unix_ms: int) -> datetime:
    return datetime.fromtimestamp(unix_ms / 1000, timezone.utc)


def describe(place: Place) -> SandboxInfo:
    info = place.info()
    try:
        metadata = dict(json.loads(place.settings().envs.get(METADATA, "{}")))
    except (TypeError, ValueError):  # Someone else has used the name.
        metadata = {}
    return SandboxInfo(
        sandbox_id=place.id,
        template_id=info["snapshot"],
        name=info["snapshot"],
        metadata=metadata,
        started_at=moment(info["created_unix_ms"]),
        end_at=moment(info["expires_unix_ms"]) if info["expires_unix_ms"] else None,
        state=STATES.get(info["state"], SandboxState.RUNNING),
        cpu_count=info["cpus"],
        memory_mb=info["memory_bytes"] and info["memory_bytes"] >> 20,
    )


def readable_sandboxes(root: Path) -> Iterator[SandboxInfo]:
    for path in walk(root):
        try:
            if path.parent != root:
                yield describe(Place(root, path))
        except SandboxNotFoundException:
            pass
        except SandboxException as error:
            if getattr(error.__cause__, "errno", None) != errno.EACCES:
                raise


def matches(info: SandboxInfo, query: SandboxQuery) -> bool:
    return (
        (query.metadata or {}).items() <= info.metadata.items()
        and info.state in (query.state or (SandboxState.RUNNING, SandboxState.PAUSED))
        and (query.started_after is None or info.started_at > query.started_after.astimezone())
        and query.template in (None, info.template_id)
    )


class SandboxPaginator:
    """The sandboxes that matched when it was made, a page at a time."""

    def __init__(
        self,
        root: Path,
        query: SandboxQuery | None,
        limit: int | None,
        next_token: str | None,
        order: str | None,
    ) -> None:
        if limit is not None and limit < 1:
            raise InvalidArgumentException(f"limit must be 1 or more, not {limit}")
        if order not in (None, "asc", "desc"):
            raise InvalidArgumentException(f"order is asc or desc, not {order!r}")
        with _tree.explained(root, root):
            found = [i for i in readable_sandboxes(root) if matches(i, query or SandboxQuery())]
        ascending = order == "asc"
        self._left = sorted(found, key=token_of, reverse=not ascending)
        if next_token:
            self._left = [
                info
                for info in self._left
                if token_of(info) == next_token or (token_of(info) > next_token) == ascending
            ]
        self._limit = limit or len(found)
        self.has_next = True

    @property
    def next_token(self) -> str | None:
        return token_of(self._left[0]) if self._left else None

    def next_items(self, **opts: object) -> list[SandboxInfo]:
        if not self.has_next:
            raise SandboxException("there are no more pages")
        page, self._left = self._left[: self._limit], self._left[self._limit :]
        self.has_next = bool(self._left)
        return page


def token_of(info: SandboxInfo) -> str:
    return f"{info.started_at.isoformat(timespec='milliseconds')} {info.sandbox_id}"
