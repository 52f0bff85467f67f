#!/usr/bin/env python3
"""An agent that branches its sandbox, tries ideas side by side, and goes on from the best.

usage: branching_agent.py [TAG]
"""

import operator
import secrets
import sys
from contextlib import ExitStack
from typing import Annotated, TypedDict

from forkdfs import Sandbox
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import Send
from sandbox_tool import python_tool

# The work so far: readings along a line, some of them lost, in the interpreter's memory.
LOAD = """
truth = numpy.linspace(10, 20, 50)
readings = truth.copy()
readings[5:45:4] = numpy.nan
lost = numpy.isnan(readings)
"""
SCORE = "float(numpy.abs(readings - truth).mean())"

# A model would write these. Each changes `readings` in place, so no two can share a sandbox.
IDEAS = {
    "zeros": "readings[lost] = 0",
    "mean": "readings[lost] = numpy.nanmean(readings)",
    "interpolate": "x = numpy.arange(50); "
    "readings[lost] = numpy.interp(x[lost], x[~lost], readings[~lost])",
    "careless": "del readings",
}


class Attempt(TypedDict):
    idea: str
    tag: str


class Outcome(Attempt):
    error: float | None


class State(TypedDict):
    """It holds names only, so any of LangGraph's checkpointers can keep it."""

    sandbox_id: str
    tag: str
    outcomes: Annotated[list[Outcome], operator.add]


def call(sandbox: Sandbox, code: str) -> str:
    """Calls the tool as a model's tool call would."""
    return str(tool(python_tool(sandbox)).invoke({"code": code}))


def load(state: State) -> None:
    sandbox = Sandbox.connect(state["sandbox_id"])
    print("lost readings:", call(sandbox, f"import numpy\n{LOAD}\nint(lost.sum())"))
    sandbox.branch(state["tag"])


def propose(state: State) -> list[Send]:
    return [Send("attempt", Attempt(idea=idea, tag=state["tag"])) for idea in IDEAS]


def attempt(state: Attempt) -> dict[str, list[Outcome]]:
    idea = state["idea"]
    outcome = Outcome(idea=idea, tag=f"{state['tag']}-{idea}", error=None)
    with Sandbox.create(state["tag"], leased=True) as sandbox:
        call(sandbox, IDEAS[idea])
        if score := sandbox.run_code(SCORE).text:
            outcome["error"] = float(score)
            sandbox.branch(outcome["tag"])
    return {"outcomes": [outcome]}


def adopt(state: State) -> None:
    scored = []
    for outcome in state["outcomes"]:
        error = outcome["error"]
        print(f"{outcome['idea']}:", "failed" if error is None else f"error {error:.3f}")
        if error is not None:
            scored.append((error, outcome["idea"], outcome["tag"]))
    _, idea, tag = min(scored)
    sandbox = Sandbox.connect(state["sandbox_id"])
    sandbox.restore(tag)
    print(f"kept {idea}; lost readings:", call(sandbox, "int(numpy.isnan(readings).sum())"))


def main(template: str | None) -> None:
    graph = StateGraph(State)
    graph.add_node("load", load)
    graph.add_node("attempt", attempt, input_schema=Attempt)
    graph.add_node("adopt", adopt)
    graph.add_edge(START, "load")
    graph.add_conditional_edges("load", propose, ["attempt"])
    graph.add_edge("attempt", "adopt")

    tag = f"agent-{secrets.token_hex(4)}"
    with ExitStack() as cleanup:
        sandbox = cleanup.enter_context(Sandbox.create(template, leased=True))
        for name in (tag, *(f"{tag}-{idea}" for idea in IDEAS)):
            cleanup.callback(Sandbox.delete_snapshot, name)
        graph.compile().invoke(State(sandbox_id=sandbox.sandbox_id, tag=tag, outcomes=[]))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else None)
