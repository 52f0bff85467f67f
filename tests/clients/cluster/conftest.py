"""Ray and kube-apiserver look for addresses and peers, so each module gets a network with no way out."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import apiserver
import pytest
from servers import Registry, busybox_root
from trees import PROJECT, mounted

# Like the SDK's own tests, these import forkdfs as installed from its wheel.
sys.path.append(str(PROJECT / "tests/clients/sdk"))

from sdk_wheel import installed

sys.path.insert(0, str(installed()))

CLONE_NEWNET = 0x40000000


def unroutable():
    names, counts = Path("/proc/thread-self/net/snmp").read_text().splitlines()[:2]
    return int(counts.split()[names.split().index("OutNoRoutes")])


@pytest.fixture(scope="session")
def busybox(tmp_path_factory):
    """A root directory that can be baked with no network, since this bake has cached the kernel."""
    root = busybox_root(tmp_path_factory.mktemp("busybox"))
    with mounted() as tree:
        tree.forkd("bake", "box", "--rootfs", root, "--memory", "256M")
    return root


@pytest.fixture(scope="module")
def loopback_only():
    """Moves this thread, and so all that it starts, into a new network namespace."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as home:
        if libc.unshare(CLONE_NEWNET):
            cause = os.strerror(ctypes.get_errno())
            pytest.fail(
                f"cannot make a network namespace ({cause}); run `make test-cluster` as root"
            )
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            with pytest.MonkeyPatch.context() as patch:
                for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
                    patch.delenv(name)
                yield
            assert unroutable() == 0, "something tried to reach an address beyond loopback"
        finally:
            assert libc.setns(home.fileno(), CLONE_NEWNET) == 0


@pytest.fixture(scope="module")
def registry(loopback_only, tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture(scope="module")
def api(loopback_only, tmp_path_factory):
    """A kube-apiserver that has accepted all of packaging/kubernetes."""
    with apiserver.started(tmp_path_factory.mktemp("kubernetes")) as api:
        api.install()
        yield api
