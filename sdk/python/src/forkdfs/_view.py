"""A guest's files as the host reaches them, through `root/`.

The tree keeps every link inside `root/`. A `..` could still climb out, so none gets that far.
"""

import errno
import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property, lru_cache
from io import FileIO
from pathlib import Path

from . import _tree
from ._job import run_tool
from ._place import Place
from .entries import EntryInfo, FileType
from .errors import (
    FileNotFoundException,
    InvalidArgumentException,
    NotEnoughSpaceException,
    SandboxException,
)

TYPES = {stat.S_IFREG: FileType.FILE, stat.S_IFDIR: FileType.DIR, stat.S_IFLNK: FileType.SYMLINK}
EXCEPTIONS: dict[int | None, type[SandboxException]] = {
    errno.EEXIST: InvalidArgumentException,
    errno.EINVAL: InvalidArgumentException,
    errno.EISDIR: InvalidArgumentException,
    errno.ENAMETOOLONG: InvalidArgumentException,
    errno.ENOENT: FileNotFoundException,
    errno.ENOSPC: NotEnoughSpaceException,
    errno.ENOTDIR: InvalidArgumentException,
}
WHO_AND_WHERE = 'printf "%s\\0" "$(id -u)" "$(id -g)" "$PWD" "$HOME"'
LAST_SECOND = 253402300799  # Of the year 9999, where `datetime` ends.


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int
    cwd: str
    home: str


@lru_cache(256)
def ask_guest(place: Place, user: str | None, *_depends_on: object) -> Account:
    answer = run_tool(place, "look up the user", user, "/bin/sh", "-c", WHO_AND_WHERE)
    try:
        uid, gid, cwd, home, _ = answer.split("\0")
        return Account(int(uid), int(gid), cwd, home)
    except ValueError as error:
        raise SandboxException(f"the guest's sh and id answered {answer[:200]!r}") from error


def absolute(directory: str, path: str) -> str:
    return posixpath.normpath("/" + posixpath.join(directory, path).lstrip("/"))


class View:
    """Lasts for one call of `sandbox.files`, and asks the guest only what that call needs."""

    def __init__(self, place: Place, user: str | None) -> None:
        self._place = place
        self._user = user
        self._root = place.path / ".root"  # Where the link `root` leads.
        if user:  # One that the guest lacks must fail before anything has changed.
            self.account = self._account(user)

    def _account(self, user: str | None) -> Account:
        settings = self._place.settings()
        chosen = (settings.others.get("user"), settings.others.get("cd"), settings.envs.get("HOME"))
        return ask_guest(self._place, user, self._place.info()["pid"], chosen)

    @cached_property
    def account(self) -> Account:
        return self._account(self._user)

    def resolve(self, path: str) -> str:
        """The absolute path in the guest, with no `..` left."""
        if not _tree.encoded("the path", path):
            raise InvalidArgumentException("the path is empty")
        if path.startswith("/"):
            return absolute("/", path)
        if path == "~" or path.startswith("~/"):
            return absolute(self.account.home, "." + path[1:])
        return absolute(self.account.cwd, path)

    def host(self, path: str) -> Path:
        return self._root / absolute("/", path).lstrip("/")

    @contextmanager
    def doing(self, verb: str, path: str) -> Iterator[Path]:
        try:
            yield self.host(path)
        except OSError as error:
            failure = self._place.info()["failure"]
            exception = EXCEPTIONS.get(error.errno, SandboxException)
            raise exception(f"cannot {verb} {path!r}: {failure or error.strerror}") from error

    def open(self, path: str, mode: str) -> FileIO:
        """Opens a regular file. A FIFO would otherwise make the host wait for ever."""
        irregular = InvalidArgumentException(f"{path!r} is not a regular file")
        try:
            file = FileIO(
                self.host(path),
                mode,
                opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK, 0o644),
            )
        except OSError as error:
            if error.errno == errno.ENXIO:
                raise irregular from error
            raise
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            file.close()
            raise irregular
        return file

    def make_directories(self, path: str) -> list[str]:
        """Gives those that were missing."""
        missing = []
        while path != "/" and not self.host(path).is_dir():
            missing.append(path)
            path = posixpath.dirname(path)
        for directory in reversed(missing):
            self.host(directory).mkdir(0o755, exist_ok=True)
        return missing

    def hand_over(self, paths: list[str]) -> None:
        """Gives new files to the user that the call named, if it named one."""
        if self._user and paths:
            owner = f"{self.account.uid}:{self.account.gid}"
            run_tool(self._place, "change the owner", "0", "chown", owner, *paths)

    def _names(self, table: str, shown_as: int, own: int) -> dict[int, str]:
        names = {}
        with suppress(OSError, InvalidArgumentException), self.open(table, "r") as file:
            for line in reversed((file.read(1 << 20) or b"").decode(errors="replace").split("\n")):
                with suppress(ValueError):
                    name, _, number, *_ = line.split(":")
                    names[int(number)] = name
        # The files of the sandbox's user show with the ids of the sandbox's owner on the host.
        return names | {shown_as: names.get(own, str(own))}

    @cached_property
    def _owners(self) -> tuple[dict[int, str], dict[int, str]]:
        shown, own = self._root.parent.stat(), self._account(None)
        users = self._names("/etc/passwd", shown.st_uid, own.uid)
        return users, self._names("/etc/group", shown.st_gid, own.gid)

    def entry(self, path: str) -> EntryInfo:
        host = self.host(path)
        facts = host.lstat()
        users, groups = self._owners
        entry = EntryInfo(
            name=posixpath.basename(path) or "/",
            type=TYPES.get(stat.S_IFMT(facts.st_mode)),
            path=path,
            size=facts.st_size,
            mode=stat.S_IMODE(facts.st_mode),
            permissions=stat.filemode(facts.st_mode),
            owner=users.get(facts.st_uid, str(facts.st_uid)),
            group=groups.get(facts.st_gid, str(facts.st_gid)),
            modified_time=datetime.fromtimestamp(
                min(max(facts.st_mtime, 0), LAST_SECOND), timezone.utc
            ),
        )
        if entry.type is FileType.SYMLINK:
            parent = os.path.relpath(os.path.realpath(host.parent), os.path.realpath(self._root))
            entry.symlink_target = absolute(parent, os.readlink(host))
            with suppress(OSError):
                entry.symlink_target_type = TYPES.get(stat.S_IFMT(host.stat().st_mode))
        return entry
