"""`sandbox.files`."""

import builtins
import itertools
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from io import FileIO
from typing import Literal, overload

from . import _tree
from ._job import run_tool
from ._place import Place
from ._view import View
from .entries import Data, EntryInfo, FileType, WriteEntry, WriteInfo
from .errors import InvalidArgumentException, SandboxException

CHUNK = 1 << 20
# A guest can make a sparse file of any size at no cost to itself.
MOST_IN_MEMORY = 1 << 30
MOST_ENTRIES = 500_000
WHOLE = (str, bytes, bytearray, memoryview, Mapping)


def as_bytes(chunk: object) -> bytes:
    if isinstance(chunk, str):
        return chunk.encode("utf-8", "replace")
    if isinstance(chunk, bytes | bytearray | memoryview):
        return bytes(chunk)
    raise InvalidArgumentException(
        f"a file's data is a str, bytes, a file or an iterable of bytes, not {type(chunk).__name__}"
    )


def chunks_of(data: Data) -> Iterator[bytes]:
    """It takes the first chunk at once, so that bad data fails before the file is emptied."""
    pieces: Iterable[object] = [data]
    if hasattr(data, "read"):
        pieces = iter(lambda: data.read(CHUNK) or None, None)
    elif isinstance(data, Iterable) and not isinstance(data, WHOLE):
        pieces = data
    chunks = map(as_bytes, pieces)
    return itertools.chain([next(chunks, b"")], chunks)


def stream(view: View, path: str, file: FileIO) -> Iterator[bytes]:
    with view.doing("read", path), file:
        while chunk := file.read(CHUNK):
            yield chunk


class Filesystem:
    """A guest's files. Relative paths start where its commands do, and `~` is the user's home."""

    def __init__(self, place: Place) -> None:
        self._place = place

    @overload
    def read(
        self,
        path: str,
        format: Literal["text"] = "text",
        user: str | None = None,
        request_timeout: float | None = None,
        gzip: bool = False,
        stream_idle_timeout: float | None = None,
    ) -> str: ...

    @overload
    def read(
        self,
        path: str,
        format: Literal["bytes"],
        user: str | None = None,
        request_timeout: float | None = None,
        gzip: bool = False,
        stream_idle_timeout: float | None = None,
    ) -> bytearray: ...

    @overload
    def read(
        self,
        path: str,
        format: Literal["stream"],
        user: str | None = None,
        request_timeout: float | None = None,
        gzip: bool = False,
        stream_idle_timeout: float | None = None,
    ) -> Iterator[bytes]: ...

    def read(
        self,
        path: str,
        format: str = "text",
        user: str | None = None,
        request_timeout: float | None = None,
        gzip: bool = False,
        stream_idle_timeout: float | None = None,
    ) -> str | bytearray | Iterator[bytes]:
        """Reads a file as "text", as "bytes", or as a "stream" of chunks."""
        if format not in ("text", "bytes", "stream"):
            raise InvalidArgumentException(f"format is text, bytes or stream, not {format!r}")
        view = View(self._place, user)
        path = view.resolve(path)
        with view.doing("read", path):
            file = view.open(path, "r")
            if format == "stream":
                return stream(view, path, file)
            with file:
                data, size = bytearray(), os.fstat(file.fileno()).st_size
                while max(size, len(data)) <= MOST_IN_MEMORY:
                    if not (chunk := file.read(CHUNK)):
                        return data.decode("utf-8", "replace") if format == "text" else data
                    data += chunk
        raise InvalidArgumentException(f'{path!r} is over 1 GiB; read it with format="stream"')

    def write(
        self,
        path: str,
        data: Data,
        user: str | None = None,
        request_timeout: float | None = None,
        gzip: bool = False,
        use_octet_stream: bool | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> WriteInfo:
        """Makes or overwrites a file, and makes the directories above it."""
        return self.write_files([{"path": path, "data": data}], user, metadata=metadata)[0]

    def write_files(
        self,
        files: Iterable[WriteEntry],
        user: str | None = None,
        request_timeout: float | None = None,
        gzip: bool = False,
        use_octet_stream: bool | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> list[WriteInfo]:
        if metadata:
            raise InvalidArgumentException("forkd keeps no metadata on files")
        view = View(self._place, user)
        planned = [(view.resolve(entry["path"]), chunks_of(entry["data"])) for entry in files]
        for path, chunks in planned:
            with view.doing("write", path):
                made = view.make_directories(posixpath.dirname(path))
                with view.open(path, "w") as file:
                    for chunk in chunks:
                        _tree.write_all(file.fileno(), chunk)
            view.hand_over([*made, path])
        return [WriteInfo(posixpath.basename(path), FileType.FILE, path) for path, _ in planned]

    def exists(
        self, path: str, user: str | None = None, request_timeout: float | None = None
    ) -> bool:
        view = View(self._place, user)
        path = view.resolve(path)
        with view.doing("look for", path) as host, suppress(FileNotFoundError, NotADirectoryError):
            host.lstat()
            return True
        return False

    def get_info(
        self, path: str, user: str | None = None, request_timeout: float | None = None
    ) -> EntryInfo:
        view = View(self._place, user)
        path = view.resolve(path)
        with view.doing("look at", path):
            return view.entry(path)

    def make_dir(
        self, path: str, user: str | None = None, request_timeout: float | None = None
    ) -> bool:
        """Makes a directory and those above it. False if it was there."""
        view = View(self._place, user)
        path = view.resolve(path)
        with view.doing("make the directory", path):
            made = view.make_directories(path)
        view.hand_over(made)
        return bool(made)

    def rename(
        self,
        old_path: str,
        new_path: str,
        user: str | None = None,
        request_timeout: float | None = None,
    ) -> EntryInfo:
        view = View(self._place, user)
        old_path, new_path = view.resolve(old_path), view.resolve(new_path)
        if "/" in (old_path, new_path):
            raise InvalidArgumentException("the guest's root cannot be renamed or replaced")
        with view.doing("rename", old_path) as old:
            old.lstat()
            view.hand_over(view.make_directories(posixpath.dirname(new_path)))
            old.rename(view.host(new_path))
            return view.entry(new_path)

    def remove(
        self, path: str, user: str | None = None, request_timeout: float | None = None
    ) -> None:
        """Removes a file, or a directory with all in it. A missing one is no error."""
        path = View(self._place, user).resolve(path)
        if path == "/":
            raise InvalidArgumentException("the guest's root cannot be removed")
        # The guest does the walking: it is quicker, and a bottomless tree is then its own problem.
        run_tool(self._place, f"remove {path!r}", "0", "rm", "-rf", path)

    def list(
        self,
        path: str,
        depth: int | None = 1,
        user: str | None = None,
        request_timeout: float | None = None,
    ) -> builtins.list[EntryInfo]:
        """The entries down to `depth` levels, by path. Links among them are not followed."""
        if depth is not None and depth < 1:
            raise InvalidArgumentException(f"depth must be 1 or more, not {depth}")
        view = View(self._place, user)
        entries: builtins.list[EntryInfo] = []
        pending = [(view.resolve(path), depth or 1)]
        for directory, levels in pending:
            with view.doing("list", directory) as host:
                for name in os.listdir(host):
                    with suppress(FileNotFoundError):  # The guest may have just removed it.
                        entries.append(entry := view.entry(posixpath.join(directory, name)))
                        if entry.type is FileType.DIR and levels > 1:
                            pending.append((entry.path, levels - 1))
            if len(entries) > MOST_ENTRIES:
                raise SandboxException(f"{path!r} has over {MOST_ENTRIES} entries; lower depth")
        return sorted(entries, key=lambda entry: entry.path.split("/"))
