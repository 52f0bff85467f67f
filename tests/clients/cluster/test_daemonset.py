"""The image under runc, started as the pods that kube-apiserver stored describe it."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from kubelet import SLEEP, scheduled
from servers import run
from trees import eventually

pytestmark = pytest.mark.slow

BOX = "/run/forkd/tree/box"


@pytest.fixture(scope="module")
def box(busybox, api, registry, tmp_path_factory):
    """The reference of a snapshot that was baked and pushed in the pod of another node."""
    with scheduled(api, tmp_path_factory.mktemp("node"), None, busybox) as cluster:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        cache = cluster.node.host_path("/var/cache/forkd")
        cache.parent.mkdir(parents=True)
        cache.symlink_to(os.environ.get("FORKD_CACHE") or home / "forkd")
        shutil.copytree(busybox, cluster.node.host_path("/run/forkd/busybox"), symlinks=True)
        daemon = cluster.start_daemon("")
        daemon.until_passes("readinessProbe")
        daemon.shell("forkd bake box --rootfs /run/forkd/busybox --memory 256M --net none")
        digest = daemon.shell('forkd push box "$1"', f"{registry.repository}:box")
    return f"{registry.repository}@{digest}"


@pytest.fixture
def cluster(api, box, busybox, tmp_path):
    with scheduled(api, tmp_path, box, busybox) as cluster:
        yield cluster


def status(container):
    return json.loads(container.read("/run/forkd/tree/.status"))


def fork(client, path):
    """Makes a sandbox with a file in its RAM, and gives the pid of its VMM."""
    client.shell('mkdir "$1"; "$1/run" -c "echo $1 >/mark"', path)
    return json.loads(client.read(f"{path}/info"))["pid"]


def remembers(client, path):
    return client.shell('"$1/run" cat /mark', path) == path


def test_the_example_waits_for_the_daemon_and_then_forks(cluster):
    example = cluster.example()
    example.until("it waits", lambda: "waiting for" in example.log.read_text())
    daemon = cluster.daemon()
    assert example.wait() == 0
    kernel = example.log.read_text().splitlines()[-1]
    assert kernel == daemon.shell(f"{BOX}/run uname -sr") != run("uname", "-sr").strip()
    assert status(daemon)["isolation"] == "full"
    assert daemon.shell(f"ls {BOX}/children") == ""


def test_pods_are_told_apart_by_uid_and_group(cluster):
    cluster.daemon()
    fork(cluster.client(), f"{BOX}/children/mine")
    neighbour, stranger = cluster.client(runAsUser=10002), cluster.client(supplementalGroups=[])
    fork(neighbour, f"{BOX}/children/theirs")
    assert "Permission denied" in neighbour.attempt("cat", f"{BOX}/children/mine/info").stderr
    assert "Permission denied" in stranger.attempt("mkdir", f"{BOX}/children/other").stderr


def test_a_killed_pod_takes_the_sandbox_of_its_run(cluster):
    daemon = cluster.daemon()
    client = cluster.example([f"{BOX}/run", *SLEEP])
    client.until("it has forked", lambda: status(daemon)["sandboxes"] == 1)
    client.kill()
    eventually("the sandbox is gone", lambda: status(daemon)["sandboxes"] == 0)


def test_limits_use_cgroups_that_the_pod_makes(cluster):
    daemon, client = cluster.daemon(), cluster.client()
    vmm = fork(client, f"{BOX}/children/a")
    client.shell(f"printf 'memory 400M\\ncpu 0.5\\n' >{BOX}/children/a/ctl")
    assert remembers(client, f"{BOX}/children/a")
    assert Path(status(daemon)["run_dir"]).name in Path(f"/proc/{vmm}/cgroup").read_text()


def test_sandboxes_run_on_through_a_crash_of_the_daemon(cluster):
    daemon, client = cluster.daemon(), cluster.client()
    vmm, crashed = fork(client, f"{BOX}/children/a"), status(daemon)["pid"]
    os.kill(crashed, signal.SIGKILL)
    daemon.until("the crash is seen", lambda: "left its sandboxes" in daemon.log.read_text())
    daemon.until_passes("livenessProbe")
    assert status(client)["pid"] != crashed
    assert remembers(client, f"{BOX}/children/a")
    assert json.loads(client.read(f"{BOX}/children/a/info"))["pid"] == vmm


def test_a_rollout_hibernates_sandboxes_and_a_running_pod_wakes_them(cluster):
    daemon, client = cluster.daemon(), cluster.client()
    family = [f"{BOX}/children/a", f"{BOX}/children/a/children/b"]
    vmms = [fork(client, path) for path in family]
    leaser = cluster.example([f"{BOX}/run", "-c", "echo began; sleep 100000"])
    leaser.until("it has begun", lambda: "began" in leaser.log.read_text())
    assert daemon.delete() == 0
    assert cluster.node.mounts() == []
    assert not any(os.path.exists(f"/proc/{vmm}") for vmm in vmms)
    assert leaser.wait() == 125

    cluster.daemon()
    eventually("the leased one is gone", lambda: client.shell(f"ls {BOX}/children") == "a")
    assert [client.read(f"{path}/state") for path in family] == ["hibernated"] * 2
    assert all(remembers(client, path) for path in family)


def test_a_killed_container_loses_running_sandboxes_and_nothing_else(cluster):
    daemon, client = cluster.daemon(), cluster.client()
    vmm = fork(client, f"{BOX}/children/awake")
    fork(client, f"{BOX}/children/asleep")
    client.shell(f"echo hibernate >{BOX}/children/asleep/ctl")
    daemon.kill()
    eventually("its VMM has ended", lambda: not os.path.exists(f"/proc/{vmm}"))
    assert "not connected" in client.attempt("ls", BOX).stderr

    daemon = cluster.daemon()
    assert cluster.node.mounts() == ["/run/forkd/tree"]
    eventually("it has failed", lambda: client.read(f"{BOX}/children/awake/state") == "failed")
    assert remembers(client, f"{BOX}/children/asleep")
    assert daemon.delete() == 0


def test_the_probes_fail_while_there_is_no_tree(cluster):
    daemon = cluster.daemon()
    fork(daemon, f"{BOX}/children/a")
    crashed = status(daemon)["pid"]
    supervisor = json.loads(run(*cluster.node.runc, "state", daemon.name))["pid"]
    os.kill(supervisor, signal.SIGSTOP)
    os.kill(crashed, signal.SIGKILL)
    eventually("it is not alive", lambda: not daemon.passes("livenessProbe"))
    assert not daemon.passes("readinessProbe")
    os.kill(supervisor, signal.SIGCONT)
    daemon.until_passes("readinessProbe")


def test_a_pod_is_not_ready_until_all_its_snapshots_have_come(cluster, registry):
    late = f"{registry.repository}:late"
    daemon = cluster.start_daemon(f"late={late}\n box={cluster.box}")
    daemon.until("the other has come", lambda: daemon.attempt("ls", BOX).returncode == 0)
    assert late in daemon.log.read_text()
    assert daemon.passes("livenessProbe") and not daemon.passes("readinessProbe")
    daemon.shell('forkd push box "$1"', late)
    daemon.until_passes("readinessProbe")
    assert daemon.shell('ls "$FORKD_ROOT"').split() == ["box", "late"]


@pytest.mark.parametrize(
    ("pull", "options", "code", "cause"),
    [
        ("a=b $(echo${IFS}c)", [], 2, "word 2 of FORKD_PULL is not TAG=REF"),
        ("", ["--max-memory", "lots"], 2, "--max-memory"),
        ("", ["--store", "/run/forkd/tree/store"], 1, "cannot be inside the tree"),
    ],
)
def test_a_bad_setting_ends_the_container_with_its_cause(cluster, pull, options, code, cause):
    daemon = cluster.start_daemon(pull, *options)
    assert daemon.wait() == code
    assert cause in daemon.log.read_text()
