"""The gateways list and change all of a tree, so each test must leave it as it was."""

import subprocess

import pytest
from gateways import busybox_root, serving


@pytest.fixture(scope="session")
def roots(tmp_path_factory):
    directory = tmp_path_factory.mktemp("roots")
    busybox_root(directory / "busybox")
    return directory


@pytest.fixture(scope="session")
def tiny(tree, roots):
    """The shared tree, with a second snapshot: `tiny` has only BusyBox."""
    tree.forkd("bake", "tiny", "--rootfs", roots / "busybox", "--memory", "256M")
    return tree


@pytest.fixture
def tidy(tiny):
    """The same tree. The sandboxes and snapshots that a test adds are removed after it."""

    def contents():
        return {*tiny.root.glob("[!.]*"), *tiny.root.glob("[!.]*/children/*")}

    before = contents()
    yield tiny
    subprocess.run(["rm", "-rf", "--", *(contents() - before)], check=True)


@pytest.fixture(scope="session")
def shared_gateway(tiny):
    with serving(tiny, "--max-body", "1M", "--max-upload", "4M", "--max-output", "1M") as gateway:
        yield gateway


@pytest.fixture
def api(shared_gateway, tidy):
    return shared_gateway


@pytest.fixture
def box(api):
    return api.fork()


@pytest.fixture
def anyio_backend():
    return "asyncio"
