"""What runs in Ray's workers, beside a node's forkd."""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

from .. import _tree
from ..errors import SandboxException
from ..sandbox import Sandbox
from ._snapshot import ClusterError, Snapshot
from ._store import TRANSIT, Store


@dataclass(frozen=True)
class Outcome:
    """A value, or else the `obstacle` of this node, which another node may not have."""

    node: str
    value: Any = None
    obstacle: str | None = None


def _outcome(work: Callable[[], Any]) -> Outcome:
    node = ray.get_runtime_context().get_node_id()
    try:
        return Outcome(node, work())
    except _Unfit as error:
        return Outcome(node, obstacle=str(error))


class _Unfit(Exception):
    """Never raised by a task's own code, whose `ClusterError` is no reason to run it again."""


def ask(question: Callable[..., Any], *arguments: Any) -> Outcome:
    """Calls a method of this node's `Store`."""

    def work() -> Any:
        try:
            return question(Store(), *arguments)
        except ClusterError as error:
            raise _Unfit(error) from error

    return _outcome(work)


def attempt(
    snapshot: Snapshot, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Outcome:
    """Calls the function with a fresh sandbox, whose lease ends even if this worker is killed."""

    def work() -> Any:
        store = Store()
        try:
            processes = store.processes()
            sandbox = _fork(store, snapshot)
        except (ClusterError, SandboxException) as error:
            raise _Unfit(error) from error
        try:
            return function(sandbox, *args, **kwargs)
        finally:
            # What the function returned or raised means nothing if forkd ended under it.
            survived = _survived(store, processes, sandbox, snapshot)
            with contextlib.suppress(SandboxException, OSError):
                sandbox.kill()
            if not survived:
                raise _Unfit(f"forkd at {store.root} ended during the task")

    return _outcome(work)


def _fork(store: Store, snapshot: Snapshot) -> Sandbox:
    tag = store.provide(snapshot)
    sandbox = Sandbox.create(tag, root=store.root, leased=True)
    try:
        if store.id_of(tag) != snapshot.id:
            raise ClusterError(f"the snapshot {tag} was replaced as it was forked")
    except BaseException:
        sandbox.kill()
        raise
    return sandbox


def _survived(
    store: Store, processes: tuple[int, int], sandbox: Sandbox, snapshot: Snapshot
) -> bool:
    try:
        if not sandbox.is_running():
            # Its task may have done that. But a daemon that is stopping removes every sandbox
            # while it still answers, and shows it only by refusing to fork.
            _fork(store, snapshot).kill()
        return store.processes() == processes
    except (ClusterError, SandboxException, OSError):
        return False


def publish(sandbox: Sandbox, reference: str) -> Snapshot:
    """In a task: branches the sandbox, and pushes the branch for any node to fork.

    The sandbox runs on, whether or not this succeeds.
    """
    store = Store()
    outgoing = store.root / sandbox.branch(f"{TRANSIT}{secrets.token_hex(8)}")
    try:
        # In case this worker is killed.
        _tree.control(outgoing, "expire 24h")
        digest = store.forkd("push", outgoing.name, reference)
        repository = re.sub(r"(:[^:/@]+)?(@[^/]+)?$", "", reference.strip(), count=1)
        # No part travels. It gives this node the same settings as every other will get.
        return store.pull(f"{repository}@{digest}")
    finally:
        with contextlib.suppress(OSError):
            outgoing.rmdir()
