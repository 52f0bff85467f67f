"""Tells Ray which nodes a task should prefer, and which have failed it. Ray does the placing."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import (
    In,
    NodeAffinitySchedulingStrategy,
    NodeLabelSchedulingStrategy,
    NotIn,
)

from . import _node
from ._node import Outcome
from ._snapshot import ClusterError, Snapshot
from ._store import Store

# The Ray resource of a node that runs forkd. Each task takes one.
RESOURCE = "forkd"
NODE_LABEL = "ray.io/node-id"
# How long a survey of who has a snapshot is trusted, and how long a node may take over a question.
SURVEY_SECONDS = 600
ANSWER_SECONDS = 60

_log = logging.getLogger("forkdfs.ray")
_ask: Any = ray.remote(_node.ask)
_attempt: Any = ray.remote(_node.attempt)


def forkd_nodes(needs: Mapping[str, float] | None = None) -> dict[str, str]:
    """The living nodes that run forkd and could hold a task, by id, each with a name for messages."""
    everyone: Callable[[], list[dict[str, Any]]] = ray.nodes
    nodes = {
        node["NodeID"]: f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})"
        for node in everyone()
        if node["Alive"]
        and RESOURCE in node["Resources"]
        and all(node["Resources"].get(name, 0) >= amount for name, amount in (needs or {}).items())
    }
    if not nodes and not needs:
        raise ClusterError(
            f"no living Ray node has the resource {RESOURCE}; start each that runs forkd with "
            f"""--resources '{{"{RESOURCE}": N}}'"""
        )
    return nodes


def needs_of(options: Mapping[str, Any]) -> dict[str, float]:
    """The resources that Ray reserves for a task with these options."""
    named = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
    given = {name: options[key] for name, key in named.items() if options.get(key) is not None}
    return {"CPU": 1, **given, **options["resources"]}


def strategy(preferred: Collection[str], unfit: Collection[str]) -> Any:
    """Ray takes a preferred node while one has room, and otherwise any that has."""
    if not preferred and not unfit:
        return "SPREAD"
    one_of: Any = In
    none_of: Any = NotIn
    return NodeLabelSchedulingStrategy(
        hard={NODE_LABEL: none_of(*sorted(unfit))} if unfit else {},
        soft={NODE_LABEL: one_of(*sorted(preferred))} if preferred else {},
    )


def failure(what: str, nodes: dict[str, str], obstacles: dict[str, str]) -> ClusterError:
    lines = [f"  {nodes.get(node, node[:8])}: {why}" for node, why in obstacles.items()]
    return ClusterError("\n".join([f"{what}:", *lines]))


async def result_of(remote: Any, /, *args: Any, **kwargs: Any) -> Outcome:
    """Runs a task. Whoever stops waiting for it cancels it."""
    # In an empty context it is no child of the actor's call. Ray would cancel a child first, without
    # force, and then ignore a second cancel.
    task = contextvars.Context().run(remote.remote, *args, **kwargs)
    try:
        outcome: Outcome = await task
    except asyncio.CancelledError:
        # Only force ends a worker that is waiting in the guest. Its lease goes with it.
        ray.cancel(task, force=True)
        raise
    return outcome


class Dispatcher:
    """An async actor. It knows only where snapshots were last seen."""

    def __init__(self) -> None:
        self._surveys: dict[str, tuple[float, asyncio.Task[set[str]]]] = {}

    async def run(
        self,
        options: dict[str, Any],
        snapshot: Snapshot,
        function: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not isinstance(snapshot, Snapshot):
            raise TypeError(f"a task needs a Snapshot, not {type(snapshot).__name__}")
        holders, obstacles = await self._holders(snapshot.id), dict[str, str]()
        while True:
            task = _attempt.options(**options, scheduling_strategy=strategy(holders, obstacles))
            outcome = await result_of(task, snapshot, function, *args, **kwargs)
            if outcome.obstacle is None:
                holders.add(outcome.node)
                return outcome.value
            holders.discard(outcome.node)
            obstacles[outcome.node] = outcome.obstacle
            nodes = forkd_nodes(needs_of(options))
            if nodes.keys() <= obstacles.keys():
                raise failure("no node could run the task", nodes, obstacles)
            where = nodes.get(outcome.node, outcome.node[:8])
            _log.warning("a task moves on from %s: %s", where, outcome.obstacle)

    async def pull(self, reference: str) -> Snapshot:
        nodes, obstacles = forkd_nodes(), {}
        for node in nodes:
            outcome = await self._ask(node, None, Store.pull, reference)
            if outcome.obstacle is None:
                snapshot: Snapshot = outcome.value
                self._surveys.pop(snapshot.id, None)
                return snapshot
            obstacles[node] = outcome.obstacle
        raise failure("no node could pull the snapshot", nodes, obstacles)

    async def find(self, tag: str) -> Snapshot:
        nodes = forkd_nodes()
        answers = await self._ask_all(nodes, Store.id_of, tag)
        ids = {answer.value for answer in answers if answer.value}
        if len(ids) == 1:
            return Snapshot(ids.pop())
        said = {each.node: each.obstacle or each.value or "it has no such tag" for each in answers}
        what = f"{tag} is not the same snapshot on every node" if ids else f"no node has {tag}"
        raise failure(what, nodes, said)

    async def evict(self, snapshot: Snapshot) -> None:
        nodes = forkd_nodes()
        answers = await self._ask_all(nodes, Store.evict, snapshot.id)
        self._surveys.pop(snapshot.id, None)
        if obstacles := {each.node: each.obstacle for each in answers if each.obstacle}:
            raise failure("some nodes kept the snapshot", nodes, obstacles)

    async def _holders(self, snapshot_id: str) -> set[str]:
        """The tasks of a snapshot share one survey, and keep its result up to date."""

        async def survey(nodes: Collection[str]) -> set[str]:
            answers = await self._ask_all(nodes, Store.find, snapshot_id)
            return {answer.node for answer in answers if answer.value}

        now = time.monotonic()
        if snapshot_id not in self._surveys or self._surveys[snapshot_id][0] < now:
            self._surveys = {key: kept for key, kept in self._surveys.items() if kept[0] >= now}
            started = asyncio.create_task(survey(forkd_nodes()))
            self._surveys[snapshot_id] = (now + SURVEY_SECONDS, started)
        return await asyncio.shield(self._surveys[snapshot_id][1])

    async def _ask_all(self, nodes: Collection[str], *question: Any) -> list[Outcome]:
        return await asyncio.gather(*(self._ask(node, ANSWER_SECONDS, *question) for node in nodes))

    async def _ask(self, node: str, seconds: float | None, *question: Any) -> Outcome:
        # It takes no resource, so that a busy node answers too.
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        task = _ask.options(num_cpus=0, scheduling_strategy=there)
        try:
            return await asyncio.wait_for(result_of(task, *question), seconds)
        except TimeoutError:
            return Outcome(node, obstacle=f"it did not answer in {seconds} s")
        except RayError as error:
            return Outcome(node, obstacle=str(error))
