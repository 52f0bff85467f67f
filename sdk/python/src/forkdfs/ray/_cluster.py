"""`Cluster`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .. import _tree
from ..sandbox import Sandbox
from ._dispatcher import RESOURCE, Dispatcher
from ._snapshot import Snapshot

T = TypeVar("T")

# Tasks that Ray knows of at once. Later ones wait their turn in the dispatcher's queue.
MOST_IN_FLIGHT = 10_000


class Cluster:
    """The nodes of the current Ray cluster that have the resource `forkd`.

    `options` are those of a Ray task, such as `num_cpus`, `resources` and `max_retries`.
    """

    def __init__(self, **options: Any) -> None:
        for name in ("scheduling_strategy", "label_selector", "fallback_strategy", "num_returns"):
            if name in options:
                raise TypeError(f"a Cluster takes no {name}; choose nodes with resources")
        resources = {RESOURCE: 1} | (options.get("resources") or {})
        self._options: dict[str, Any] = options | {"resources": resources}
        # Ray checks them here, and not first in some task.
        ray.remote(**self._options)(lambda: None)
        if not ray.is_initialized():
            raise RuntimeError("call ray.init() before making a Cluster")
        # Beside its owner, so that the death of no other node takes it.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor: Any = ray.remote(Dispatcher)
        self._dispatcher = actor.options(
            num_cpus=0, max_concurrency=MOST_IN_FLIGHT, scheduling_strategy=here
        ).remote()

    def pull(self, reference: str) -> Snapshot:
        """Pulls it on one node. The result means what the reference names now."""
        _tree.encoded("a reference", reference)
        snapshot: Snapshot = ray.get(self._dispatcher.pull.remote(reference))
        return snapshot

    def find(self, tag: str) -> Snapshot:
        """The snapshot that nodes already have under this tag. Only they run its tasks."""
        snapshot: Snapshot = ray.get(self._dispatcher.find.remote(_tree.checked_tag(tag)))
        return snapshot

    def submit(
        self,
        snapshot: Snapshot | ray.ObjectRef[Snapshot],
        function: Callable[Concatenate[Sandbox, ...], T],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> ray.ObjectRef[T]:
        """Calls `function(sandbox, *args, **kwargs)` on some node, with a fresh fork of the snapshot.

        If that node or its forkd dies, the function is called again on another.
        """
        if not isinstance(snapshot, Snapshot | ray.ObjectRef):
            raise TypeError(f"a task needs a Snapshot from pull, find or publish, not {snapshot!r}")
        if not callable(function):
            raise TypeError(f"a task needs a function, not {function!r}")
        result: ray.ObjectRef[T] = self._dispatcher.run.remote(
            self._options, snapshot, function, *args, **kwargs
        )
        return result

    def evict(self, snapshot: Snapshot) -> None:
        """Removes every node's pulled copy. A later task would pull it again."""
        ray.get(self._dispatcher.evict.remote(snapshot))
