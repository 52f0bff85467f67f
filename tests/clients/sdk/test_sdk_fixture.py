"""The fixture, in a pytest of its own that finds it through the wheel's entry point."""

import subprocess
import sys

from trees import eventually

SUITE = """
import os, pytest

@pytest.mark.parametrize("attempt", [1, 2])
def test_each_is_fresh(forkd_sandbox, attempt):
    assert not forkd_sandbox.files.exists("/mine")
    forkd_sandbox.files.write("/mine", "")

@pytest.mark.forkd(envs={"A": "b"})
def test_options(forkd_sandbox):
    assert forkd_sandbox.commands.run("echo $A").stdout == "b\\n"

@pytest.mark.forkd("typo")
def test_a_missing_snapshot(forkd_sandbox):
    pass

def test_killed(forkd_sandbox):
    assert len(os.listdir(forkd_sandbox.path.parent)) == int(os.environ["BEFORE"]) + 1
    forkd_sandbox.fork()
    os.kill(os.getpid(), 9)
"""


def test_each_test_gets_a_child_that_goes_even_if_pytest_is_killed(tree, tmp_path, monkeypatch):
    before = tree.children("py")
    monkeypatch.setenv("BEFORE", str(len(before)))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_suite.py").write_text(SUITE)
    command = [sys.executable, "-u", "-m", "pytest", "-v", "--strict-markers", "-p", "forkdfs"]
    done = subprocess.run(
        [*command, "--forkd-template", "py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    outcomes = [line.split()[1] for line in done.stdout.splitlines() if line.endswith("%]")]
    assert (outcomes, done.returncode) == (["PASSED"] * 3 + ["ERROR"], -9), done
    eventually("no sandbox is left", lambda: tree.children("py") == before)
