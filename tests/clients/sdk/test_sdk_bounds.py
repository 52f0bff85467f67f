"""On a tree of its own, which has caps and is open to a group."""

import os
import subprocess

import pytest
from forkdfs import CommandExitException, RateLimitException, Sandbox, SandboxException
from sdk_wheel import installed
from trees import mounted

pytestmark = pytest.mark.slow
NOBODY = 65534

AS_A_MEMBER = """
import sys
from forkdfs import *
try:
    Sandbox.connect(sys.argv[1])
except SandboxException as error:
    print(error)
with Sandbox.create("py", leased=True) as leased, Sandbox.create("py") as sandbox:
    assert len(Sandbox.list().next_items()) == 2
    leased.files.write("a/b", "1")
    assert leased.files.get_info("a/b").owner == "root"
    assert leased.run_code("open('/a/b').read()").text == "'1'"
    [fork] = sandbox.fork()
    tag = sandbox.branch()
    sandbox.restore(tag)
assert Sandbox.kill(fork.sandbox_id) and Sandbox.delete_snapshot(tag)
"""


@pytest.fixture(scope="module")
def capped():
    group = ["--group", str(NOBODY)] if os.geteuid() == 0 else []
    with mounted("--max-output", "1M", "--max-sandboxes", "4", *group) as tree:
        tree.forkd("bake", "py", "--debian", "python3,python3-numpy", "--memory", "1G")
        yield tree


def test_caps_are_explained(capped):
    with Sandbox.create("py", root=capped.root, leased=True) as sandbox:
        with pytest.raises(RateLimitException, match="max-sandboxes"):
            sandbox.fork(count=4)
        with pytest.raises(CommandExitException, match="no room for more output"):
            sandbox.commands.run("yes", timeout=0)
        sizes = []
        sandbox.commands.run(
            "head -c 5M /dev/zero", on_stdout=lambda t: sizes.append(len(t)), retain_output=False
        )
        assert sum(sizes) == 5 << 20


def test_a_command_never_takes_part_of_its_input_for_the_whole(capped):
    with Sandbox.create("py", root=capped.root, leased=True) as sandbox:
        with pytest.raises(SandboxException, match="cannot pass on the input"):
            sandbox.commands.run("cat >/dev/null; touch /done", stdin=bytes(5 << 20))
        assert not sandbox.files.exists("/done")


def test_output_that_is_kept_is_bounded(fresh):
    with pytest.raises(SandboxException, match="over 256 MiB"):
        fresh.commands.run("cat /dev/zero", timeout=0)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_a_member_of_the_group_needs_no_privileges(capped):
    for directory in (capped.root.parent, installed().parent):
        directory.chmod(0o755)
    with Sandbox.create("py", root=capped.root, leased=True) as private:
        printed = subprocess.check_output(
            ["python3", "-c", AS_A_MEMBER, private.sandbox_id],
            env={"PATH": os.defpath, "PYTHONPATH": installed(), "FORKD_ROOT": capped.root},
            user=NOBODY,
            group=NOBODY,
            extra_groups=[],
            cwd="/",
            text=True,
        )
    assert "you may not read" in printed
    assert capped.children("py") == []
