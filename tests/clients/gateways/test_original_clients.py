"""The clients that the original forkd publishes, unchanged.

That package's `Sandbox` class must stay out of these tests: it does not use REST, and dials a fixed
private address.
"""

import json
import os
from pathlib import Path

import pytest
from forkd import Controller, ControllerError
from gateways import serving
from mcp_client import connected
from trees import PATIENCE

needs_cgroups = pytest.mark.skipif(os.geteuid() != 0, reason="a memory limit needs root here")


def cached_kernel():
    """Debian's, which the bakes of the fixtures have left in the cache beside its modules."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    kernels = Path(os.environ.get("FORKD_CACHE") or caches / "forkd", "kernels")
    return next(next(kernels.glob("*/lib")).with_name("boot").iterdir())


def test_the_controller(api, tidy, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    controller = Controller(api.url, api.token, timeout=PATIENCE)
    assert {"py", "tiny"} <= {snapshot["tag"] for snapshot in controller.list_snapshots()}
    (sandbox,) = controller.spawn_sandboxes(
        "py", per_child_netns=True, prewarm=True, live_fork=True
    )
    id = sandbox["id"]
    assert controller.get_sandbox(id) == sandbox and sandbox in controller.list_sandboxes()
    assert controller.ping_sandbox(id)["pong"]
    ran = controller.exec_command(id, ["sh", "-c", "echo out; echo err >&2; exit 2"])
    assert (ran["stdout"], ran["stderr"], ran["exit_code"]) == ("out\n", "err\n", 2)
    assert controller.eval_code(id, "x = numpy.ones(2)")["error"] is None

    first = controller.branch_sandbox(id, diff=True)
    second = controller.branch_sandbox(id, "second", mode="live", wait=False)
    assert (first["branched_from"], second["tag"]) == (id, "second")
    (child,) = controller.spawn_sandboxes("second")
    assert controller.eval_code(child["id"], "x.tolist()")["result"] == "[1.0, 1.0]"
    for each in [child, sandbox]:
        controller.kill_sandbox(each["id"])
    for each in [second, first]:
        controller.delete_snapshot(each["tag"])
    assert not (tidy.root / "second").exists()

    with pytest.raises(ControllerError, match="404.*no sandbox"):
        controller.get_sandbox(id)
    with pytest.raises(ControllerError, match="401"):
        Controller(api.url, "wrong").list_sandboxes()


@needs_cgroups
@pytest.mark.anyio
async def test_the_mcp_server(tidy, roots):
    kernel = cached_kernel()
    with serving(tidy, "--bake-dir", roots, "--bake-dir", kernel.parent) as api:
        env = {"FORKD_URL": api.url, "FORKD_TOKEN": api.token, "FORKD_HTTP_TIMEOUT": str(PATIENCE)}
        async with connected("forkd-mcp", env=env) as tools:

            async def use(tool, **arguments):
                return json.loads(await tools.use(tool, **arguments))

            assert '"tiny"' in await tools.use("list_snapshots")
            sandbox = await use("spawn_sandboxes", snapshot_tag="py")
            assert sandbox["memory_limit_mib"] == 256
            it = {"sandbox_id": sandbox["id"]}
            assert await use("get_sandbox", **it) == sandbox
            assert sandbox["id"] in await tools.use("list_sandboxes")
            assert (await use("ping_sandbox", **it))["pong"]
            assert (await use("eval_code", **it, code="int(numpy.ones(3).sum())"))["result"] == "3"
            ran = await use("exec_command", **it, args=["sh", "-c", "echo READY | tee /tmp/log"])
            assert ran["stdout"] == "READY\n"
            assert (await use("wait_for_text", **it, path="/tmp/log", marker="READY"))["found"]
            assert (await use("branch_sandbox", **it, tag="saved"))["status"] == "ready"
            await use("kill_sandbox", **it)
            assert "404" in await tools.fail("get_sandbox", **it)

            recipe = {"rootfs": str(roots / "busybox"), "kernel": str(kernel)}
            assert (await use("create_snapshot", tag="made", **recipe))["bootable"]
            assert api.fork("made").sh("echo new") == "new\n"
