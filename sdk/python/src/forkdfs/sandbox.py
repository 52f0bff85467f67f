"""`Sandbox`."""

import builtins
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from . import _code, _tree
from ._calling import also_by_id, check_options, refuse
from ._job import METADATA
from ._place import Place, new_id
from .commands import Commands
from .errors import InvalidArgumentException, SandboxException, SandboxNotFoundException
from .execution import Execution, ExecutionError, OutputMessage, Result
from .files import Filesystem
from .handle import close_inputs
from .listing import SandboxInfo, SandboxPaginator, SandboxQuery, describe, metadata_line

if TYPE_CHECKING:
    from typing_extensions import Self


def ttl(seconds: float | None) -> str:
    return f"ttl {_tree.duration(seconds)}"


@contextmanager
def all_or_none(places: list[Place]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for place in places:
            with suppress(SandboxException):
                place.remove()
        raise


class Sandbox:
    """A microVM in a mounted tree. Get one from `create`, `connect` or `fork`."""

    default_template = "py311"
    default_sandbox_timeout = 300

    def __init__(self, place: Place) -> None:
        if not isinstance(place, Place):
            raise TypeError("use Sandbox.create(template) or Sandbox.connect(sandbox_id)")
        self._place = place
        self.commands = Commands(place)
        self.files = Filesystem(place)

    @classmethod
    def create(
        cls,
        template: str | None = None,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
        envs: Mapping[str, str] | None = None,
        secure: bool | None = None,
        allow_internet_access: bool | None = None,
        mcp: None = None,
        network: None = None,
        iam: None = None,
        lifecycle: None = None,
        volume_mounts: None = None,
        logger: object = None,
        idempotency_key: None = None,
        *,
        cpu_count: None = None,
        memory_mb: None = None,
        root: _tree.Root = None,
        leased: bool = False,
        **opts: Any,
    ) -> "Self":
        """Forks the snapshot `template`, by default FORKD_TEMPLATE, in the tree at FORKD_ROOT.

        It is killed after `timeout` seconds: by default the snapshot's `ttl`, or else 300; 0 is
        never. A `leased` one has no such default. It ends with this process, however that ends,
        and takes its forks along. The network is the snapshot's unless you ask otherwise.
        """
        check_options(opts)
        refuse(mcp=mcp, network=network, iam=iam, lifecycle=lifecycle, volume_mounts=volume_mounts)
        refuse(idempotency_key=idempotency_key, cpu_count=cpu_count, memory_mb=memory_mb)
        lines = [] if timeout is None else [ttl(timeout)]
        lines += [*_tree.env_lines(envs), metadata_line(metadata)]
        if allow_internet_access is not None:
            lines.append("net public" if allow_internet_access is True else "net none")
        tree = _tree.find_root(root)
        if template is None:
            template = os.environ.get("FORKD_TEMPLATE") or cls.default_template
        place = Place.fork(tree, _tree.find_snapshot(tree, template), leased)
        with all_or_none([place]):
            if timeout is None and not leased and place.info()["expires_unix_ms"] is None:
                lines.insert(0, ttl(cls.default_sandbox_timeout))
            place.control(*lines, "wait")
        return cls(place)

    @property
    def sandbox_id(self) -> str:
        """All that `connect` needs, from any process."""
        return self._place.id

    @property
    def path(self) -> Path:
        """Its directory in the tree."""
        return self._place.path

    def __repr__(self) -> str:
        return f"<Sandbox {self.sandbox_id}>"

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    @also_by_id
    def connect(
        self, /, timeout: float | None = None, *, on_resume: str = "restore", **opts: Any
    ) -> "Sandbox":
        """Resumes it if it is paused. `timeout` can only lengthen a running sandbox's life."""
        check_options(opts)
        refuse(on_resume=on_resume != "restore")
        line = ttl(self.default_sandbox_timeout if timeout is None else timeout)
        info = self._place.info()
        if info["state"] in ("paused", "hibernated"):
            self._place.control("resume", line)
        elif timeout is not None:
            ends = info["expires_unix_ms"]
            if ends and (timeout == 0 or time.time() + timeout > ends / 1000):
                self._place.control(line)
        return self

    @also_by_id
    def kill(self, /, **opts: Any) -> bool:
        """False if it was gone already. Its forks run on, unless it is leased."""
        check_options(opts)
        try:
            return self._place.remove()
        finally:
            close_inputs(self.sandbox_id)

    @also_by_id
    def set_timeout(self, /, timeout: float, **opts: Any) -> None:
        """Has it killed `timeout` seconds from now, or with 0 never."""
        check_options(opts)
        self._place.control(ttl(timeout))

    @also_by_id
    def get_info(self, /, **opts: Any) -> SandboxInfo:
        check_options(opts)
        return describe(self._place)

    @also_by_id
    def pause(
        self,
        /,
        keep_memory: bool | None = None,
        *,
        mode: str | None = None,
        strict: bool = False,
        **opts: Any,
    ) -> bool:
        """Keeps it on disk, with no timeout, until `connect`. False if it was paused already."""
        check_options(opts)
        refuse(keep_memory=keep_memory is False, mode=mode not in (None, "full"), strict=strict)
        if self._place.info()["state"] == "hibernated":
            return False
        self._place.control("hibernate", ttl(None))
        return True

    def is_running(self, request_timeout: float | None = None) -> bool:
        try:
            return self._place.info()["state"] in ("starting", "running")
        except SandboxNotFoundException:
            return False

    def get_host(self, port: int) -> str:
        """A `127.0.0.1:N` on the host that leads to this TCP port of the guest."""
        if not isinstance(port, int):
            raise InvalidArgumentException(f"a port is an int, not {port!r}")
        with self._place.visit() as path:
            address = path / "ports" / str(port)
            if not address.exists():
                with suppress(FileExistsError):
                    _tree.control(path, f"expose {port}")
            return address.read_text().strip()

    def run_code(
        self,
        code: str,
        language: str | None = None,
        context: None = None,
        on_stdout: Callable[[OutputMessage], object] | None = None,
        on_stderr: Callable[[OutputMessage], object] | None = None,
        on_result: Callable[[Result], object] | None = None,
        on_error: Callable[[ExecutionError], object] | None = None,
        envs: Mapping[str, str] | None = None,
        timeout: float | None = None,
        request_timeout: float | None = None,
    ) -> Execution:
        """Runs code in the warm interpreter, as a notebook would. Its exception is in `error`.

        After `timeout` seconds (300; 0 for no limit) it is interrupted, and keeps its variables.
        """
        refuse(context=context)
        collector = _code.Collector(on_stdout, on_stderr, on_result, on_error)
        return _code.run_code(self._place, code, language, envs, timeout, collector)

    @also_by_id
    def fork(
        self, /, timeout: float | None = None, count: int | None = None, **opts: Any
    ) -> builtins.list["Sandbox"]:
        """Makes `count` running copies (by default one) of this moment: all of them, or none."""
        check_options(opts)
        count = 1 if count is None else count
        if not isinstance(count, int) or count < 1:
            raise InvalidArgumentException(f"count must be 1 or more, not {count!r}")
        lines = [] if timeout is None else [ttl(timeout)]
        prefix, children = f"{new_id()}-", self.path / "children"
        places = [Place(self._place.root, children / f"{prefix}{n + 1}") for n in range(count)]
        with all_or_none(places):
            try:
                self._place.control(f"fork {count} {prefix}")
            except SandboxException:
                places.clear()  # Unlike an interrupt, a refusal has made none.
                raise
            for place in places:
                place.control(*lines, "wait")
        return [type(self)(place) for place in places]

    def branch(
        self, tag: str | None = None, *, mode: Literal["live", "diff", "full"] | None = None
    ) -> str:
        """Snapshots it as it runs, and gives the tag, for `create` and `restore`."""
        tag = f"branch-{secrets.token_hex(8)}" if tag is None else _tree.checked_tag(tag)
        if mode not in (None, "live", "diff", "full"):
            raise InvalidArgumentException(f"mode is live, diff or full, not {mode!r}")
        self._place.control(f"branch {tag} {mode or ''}")
        # A branch takes its source's settings, but these two were meant for this sandbox alone.
        with _tree.explained(self._place.root / tag, self._place.root):
            _tree.control(self._place.root / tag, ttl(None), f"unenv {METADATA}")
        return tag

    def restore(self, tag: str) -> None:
        """Rolls it back to any snapshot, in place. Its id, settings and ports stay."""
        self._place.control(f"restore {_tree.find_snapshot(self._place.root, tag).name}")

    @classmethod
    def delete_snapshot(cls, snapshot_id: str, *, root: _tree.Root = None, **opts: Any) -> bool:
        """Drops a tag that has no children. False if there was none."""
        check_options(opts)
        tree = _tree.find_root(root)
        snapshot = tree / _tree.checked_tag(snapshot_id)
        with _tree.explained(snapshot, tree), suppress(FileNotFoundError):
            snapshot.rmdir()
            return True
        return False

    @classmethod
    def list(
        cls,
        query: SandboxQuery | None = None,
        limit: int | None = None,
        next_token: str | None = None,
        order: Literal["asc", "desc"] | None = None,
        *,
        root: _tree.Root = None,
        **opts: Any,
    ) -> SandboxPaginator:
        """The sandboxes that you may read, by default the newest first."""
        check_options(opts)
        return SandboxPaginator(_tree.find_root(root), query, limit, next_token, order)
