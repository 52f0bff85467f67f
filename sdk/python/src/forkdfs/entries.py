"""What `sandbox.files` says about a file."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum
from typing import IO, TypedDict

Data = str | bytes | IO[str] | IO[bytes] | Iterable[bytes]


class FileType(Enum):
    FILE = "file"
    DIR = "dir"
    SYMLINK = "symlink"


class WriteEntry(TypedDict):
    path: str
    data: Data


@dataclass
class WriteInfo:
    name: str
    type: FileType | None
    """None for a device, a FIFO or a socket."""
    path: str
    metadata: dict[str, str] | None = field(default=None, kw_only=True)


@dataclass
class EntryInfo(WriteInfo):
    size: int
    mode: int
    permissions: str
    owner: str
    group: str
    modified_time: datetime
    symlink_target: str | None = None
    """An absolute path in the guest."""
    symlink_target_type: FileType | None = None
