import os
import subprocess
import sys

from trees import PROJECT

EXAMPLE = PROJECT / "examples/langgraph"


def test_the_agent_keeps_the_best_branch_and_leaves_nothing(tree, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGCHAIN_TRACING_V2", "false")
    before = sorted(os.listdir(tree.root)), tree.children("py")
    printed = subprocess.check_output(
        [sys.executable, EXAMPLE / "branching_agent.py", "py"], text=True
    )
    assert printed.endswith("careless: failed\nkept interpolate; lost readings: 0\n")
    assert f"py311\n{printed}```" in (EXAMPLE / "README.md").read_text()
    assert (sorted(os.listdir(tree.root)), tree.children("py")) == before


def test_the_tool_bounds_its_answer(fresh, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    from sandbox_tool import python_tool

    answer = python_tool(fresh)("print('x' * 9000); 1 / 0")
    assert "characters cut]" in answer.splitlines()[0]
    assert answer.endswith("ZeroDivisionError: division by zero\n") and len(answer) < 4100
