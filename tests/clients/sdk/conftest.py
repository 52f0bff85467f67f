"""The tests import forkdfs as installed from its wheel."""

import contextlib
import subprocess
import sys

import pytest
from sdk_wheel import installed
from trees import PATIENCE

sys.path.insert(0, str(installed()))

from forkdfs import Sandbox


@pytest.fixture(autouse=True)
def environment(tree, monkeypatch):
    monkeypatch.setenv("FORKD_ROOT", str(tree.root))
    monkeypatch.setenv("PYTHONPATH", str(installed()))
    monkeypatch.delenv("FORKD_TEMPLATE", raising=False)


@pytest.fixture(scope="module")
def box(tree):
    """Shared by the tests of a file."""
    with Sandbox.create("py", root=tree.root, leased=True) as sandbox:
        yield sandbox


@pytest.fixture
def fresh():
    with Sandbox.create("py", leased=True) as sandbox:
        yield sandbox


@pytest.fixture
def python():
    """Starts a program that sees forkdfs and the standard library, and no other package."""
    with contextlib.ExitStack() as stack:

        def start(code, *arguments):
            process = subprocess.Popen(
                [sys.executable, "-S", "-c", f"from forkdfs import *\n{code}", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.callback(process.communicate, timeout=PATIENCE)
            stack.callback(process.kill)
            return process

        yield start
