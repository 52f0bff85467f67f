"""Where a sandbox is in the tree.

The id of a sandbox made here is its name, which is random, so it can be found again after it has
moved up in place of a parent. Any other sandbox is known by its path in the tree.
"""

import errno
import json
import os
import re
import secrets
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from . import _tree
from .errors import InvalidArgumentException, SandboxGoneException, SandboxNotFoundException

OWN_ID = re.compile(r"sb-[0-9a-f]{16}(-[0-9]+)?")
PATH_ID = re.compile(rf"{_tree.NAME}(/children/{_tree.NAME})+")
GONE = (errno.ENOENT, errno.ESTALE)

# The descriptors that keep this process's leased sandboxes alive, by id.
_leases: dict[str, int] = {}


def new_id() -> str:
    return f"sb-{secrets.token_hex(8)}"


def children_of(directory: Path) -> list[Path]:
    """None, of a directory that has just gone or that is another user's."""
    try:
        return sorted((directory / "children").iterdir())
    except OSError as error:
        if error.errno in (*GONE, errno.EACCES):
            return []
        raise


def walk(root: Path) -> Iterator[Path]:
    """Every snapshot and sandbox, the shallowest first."""
    pending = deque(root / tag for tag in _tree.tags_in(root))
    while pending:
        directory = pending.popleft()
        yield directory
        pending += children_of(directory)


def exists(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        if error.errno in GONE:
            return False
        raise
    return True


def search(root: Path, name: str) -> Path | None:
    return next(filter(exists, (parent / "children" / name for parent in walk(root))), None)


class Place:
    def __init__(self, root: Path, path: Path) -> None:
        self.root = root
        self.id = path.name if OWN_ID.fullmatch(path.name) else str(path.relative_to(root))
        self._last_seen = path

    @classmethod
    def find(cls, root: Path, sandbox_id: str) -> "Place":
        with _tree.explained(root, root):
            if not isinstance(sandbox_id, str):
                raise InvalidArgumentException(f"a sandbox's id is a str, not {sandbox_id!r}")
            if OWN_ID.fullmatch(sandbox_id) and (path := search(root, sandbox_id)):
                return cls(root, path)
            if PATH_ID.fullmatch(sandbox_id) and exists(root / sandbox_id):
                return cls(root, root / sandbox_id)
        raise SandboxNotFoundException(
            f"{root} has no sandbox {sandbox_id!r}; give a sandbox_id, or TAG/children/NAME"
        )

    @classmethod
    def fork(cls, root: Path, parent: Path, leased: bool) -> "Place":
        path = parent / "children" / new_id()
        with _tree.explained(parent, root):
            if not leased:
                path.mkdir()
                return cls(root, path)
            descriptor, name = _tree.lease(path.parent)
            try:
                # The tree's own names come round again after a remount.
                path.with_name(name).rename(path)
            except BaseException:
                os.close(descriptor)
                raise
        _leases[path.name] = descriptor
        return cls(root, path)

    @property
    def path(self) -> Path:
        with _tree.explained(self.root, self.root):
            if not exists(self._last_seen):
                moved = search(self.root, self.id) if OWN_ID.fullmatch(self.id) else None
                if moved is None:
                    raise SandboxGoneException(f"sandbox {self.id} was killed, or has timed out")
                self._last_seen = moved
        return self._last_seen

    @contextmanager
    def visit(self) -> Iterator[Path]:
        """Gives the directory, and explains whatever the tree refuses."""
        path = self.path
        try:
            yield path
        except OSError as error:
            raise _tree.refusal(error, self.path, self.root) from error

    def control(self, *lines: str) -> None:
        with self.visit() as path:
            _tree.control(path, *lines)

    def info(self) -> dict[str, Any]:
        with self.visit() as path:
            return dict(json.loads((path / "info").read_bytes()))

    def settings(self) -> _tree.Settings:
        with self.visit() as path:
            return _tree.Settings.of(path)

    def remove(self) -> bool:
        """Forks move up and run on, but those of a leased sandbox go with it."""
        descriptor = _leases.pop(self.id, None)
        try:
            with self.visit() as path:
                if descriptor is None:
                    for child in children_of(path):
                        move_up(child, path.parent)
                    path.rmdir()
                else:
                    remove_family(path)
        except SandboxGoneException:
            return False
        finally:
            if descriptor is not None:
                os.close(descriptor)
        return True


def move_up(child: Path, directory: Path) -> None:
    name = child.name
    if exists(directory / name):
        name = f"{name[:55]}.{secrets.token_hex(4)}"
    with suppress(FileNotFoundError):
        child.rename(directory / name)


def remove_family(head: Path) -> None:
    family = [head]
    for member in family:
        family += children_of(member)
    for member in reversed(family[1:]):
        with suppress(FileNotFoundError):
            member.rmdir()
    head.rmdir()
