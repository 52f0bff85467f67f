import math
import socket
from datetime import UTC, datetime

import pytest
from forkdfs import (
    InvalidArgumentException,
    RateLimitException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    TemplateNotFoundException,
    TimeoutException,
)
from trees import PATIENCE, eventually


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def test_another_process_needs_only_the_id(python):
    maker = python("s = Sandbox.create('py', 0, envs={'A': 'b'}); print(s.sandbox_id)")
    sandbox_id = maker.communicate()[0].strip()
    with Sandbox.connect(sandbox_id) as sandbox:
        assert sandbox.commands.run("echo $A $HOSTNAME").stdout == f"b {sandbox_id}\n"
        assert "net none" in (sandbox.path / "ctl").read_text()
        assert sandbox.is_running()
    assert not sandbox.is_running()
    assert sandbox.kill() is False
    assert Sandbox.kill(sandbox_id) is False
    with pytest.raises(SandboxNotFoundException, match=sandbox_id):
        Sandbox.connect(sandbox_id)
    with pytest.raises(TimeoutException, match="was killed"):
        sandbox.commands.run("true")


def test_a_leased_sandbox_dies_with_its_process(tree, python):
    maker = python("print(Sandbox.create('py', leased=True).sandbox_id, flush=True); input()")
    sandbox = Sandbox.connect(maker.stdout.readline().strip())
    assert sandbox.get_info().end_at is None
    maker.kill()
    eventually("it goes", lambda: sandbox.sandbox_id not in tree.children("py"))


def test_the_timeout_is_the_ttl(monkeypatch):
    monkeypatch.setenv("FORKD_TEMPLATE", "py")
    with Sandbox.create() as sandbox:
        assert 0 < seconds_left(sandbox) <= 300
        Sandbox.set_timeout(sandbox.sandbox_id, 5000)
        sandbox.connect(timeout=1000)
        assert 1000 < seconds_left(sandbox) <= 5000
        sandbox.connect(timeout=9000)
        assert 5000 < seconds_left(sandbox) <= 9000
        sandbox.set_timeout(0)
        assert sandbox.get_info().end_at is None
        sandbox.set_timeout(0.01)
        eventually("it times out", lambda: not sandbox.is_running())


@pytest.mark.parametrize(
    ("arguments", "exception", "words"),
    [
        ({"template": "typo"}, TemplateNotFoundException, "no snapshot typo.*py"),
        ({"template": "../py"}, InvalidArgumentException, "not a snapshot's name"),
        ({"root": "/nonexistent"}, SandboxException, "no forkd tree.*/nonexistent"),
        ({"timeout": -1}, InvalidArgumentException, "timeout"),
        ({"timeout": math.nan}, InvalidArgumentException, "timeout"),
        ({"envs": {"A": 1}}, InvalidArgumentException, "value of A must be a str"),
        ({"envs": {"A=B": ""}}, InvalidArgumentException, "name of a variable"),
        ({"envs": {"A\nttl 1": ""}}, InvalidArgumentException, "printable ASCII"),
        ({"envs": {"A": "x" * 300_000}, "leased": True}, InvalidArgumentException, "KiB"),
        ({"memory_mb": 512}, InvalidArgumentException, "memory_mb"),
        ({"tiemout": 5}, TypeError, "tiemout"),
    ],
)
def test_a_refused_create_says_why_and_leaves_nothing(tree, arguments, exception, words):
    before = tree.children("py")
    with pytest.raises(exception, match=words):
        Sandbox.create(**{"template": "py", "api_key": "ignored"} | arguments)
    assert tree.children("py") == before


def test_an_id_names_a_sandbox_and_nothing_else(tree):
    for bad in ("", "py", "py/children/..", "../tree/py", "/etc", "py/children/none"):
        with pytest.raises(SandboxNotFoundException):
            Sandbox.connect(bad)
    (tree.root / "py/children/by-hand").mkdir()
    assert Sandbox.get_info("py/children/by-hand").template_id == "py"
    assert Sandbox.kill(sandbox_id="py/children/by-hand", root=tree.root) is True
    assert "by-hand" not in tree.children("py")


def test_forks_copy_the_moment_and_outlive_their_source():
    with Sandbox.create("py", 0) as source:
        source.run_code("x = [1]")
        with pytest.raises(RateLimitException):
            source.fork(count=10_000)
        first, second = source.fork(count=2, timeout=5000)
    with first, second:
        assert 300 < seconds_left(second) <= 5000
        assert first.run_code("x.append(2); x").text == "[1, 2]"
        assert Sandbox.connect(second.sandbox_id).run_code("x").text == "[1]"


def test_forks_of_a_leased_sandbox_go_with_it(fresh):
    [child] = fresh.fork()
    assert fresh.kill()
    assert not child.is_running()


def test_branch_and_restore(tree):
    with Sandbox.create("py", 5000, {"who": "source"}) as source:
        source.run_code("x = 1")
        tag = source.branch()
        with pytest.raises(InvalidArgumentException, match=tag):
            source.branch(tag)
        with pytest.raises(InvalidArgumentException):
            source.branch("a\nttl 1")
        source.run_code("x = 2")
        sleeper = source.commands.run("sleep 9999", background=True, timeout=0)
        with pytest.raises(TemplateNotFoundException):
            source.restore("typo")
        source.restore(tag)
        assert source.run_code("x").text == "1"
        with pytest.raises(TimeoutException, match="restored"):
            sleeper.wait()
    with Sandbox.create(tag, leased=True) as child:
        assert (child.get_info().end_at, child.get_info().metadata) == (None, {})
        assert child.run_code("x").text == "1"
        with pytest.raises(SandboxException, match="child"):
            Sandbox.delete_snapshot(tag)
    assert [Sandbox.delete_snapshot(tag), Sandbox.delete_snapshot(tag)] == [True, False]


def test_list_finds_by_metadata_and_connect_resumes():
    metadata = {"user": 'a "b"\n%41 é', "test": "list"}
    with Sandbox.create("py", 5000, metadata) as old, Sandbox.create("py", 0, metadata) as new:
        assert "FORKDFS" not in old.commands.run("env").stdout
        query = SandboxQuery(metadata={"test": "list"})
        pages = Sandbox.list(query, limit=1)
        [info] = pages.next_items()
        assert (info.sandbox_id, info.metadata, info.memory_mb) == (new.sandbox_id, metadata, 1024)
        rest = Sandbox.list(query, next_token=pages.next_token).next_items()
        assert [info.sandbox_id for info in rest] == [old.sandbox_id]
        assert len(pages.next_items()) == 1 and not pages.has_next

        old.files.write("/kept", "yes")
        assert [old.pause(), old.pause(), old.is_running()] == [True, False, False]
        [info] = Sandbox.list(SandboxQuery(metadata, [SandboxState.PAUSED])).next_items()
        assert (info.sandbox_id, info.end_at) == (old.sandbox_id, None)
        assert Sandbox.connect(old.sandbox_id, 4000).is_running()
        assert 300 < seconds_left(old) <= 4000
        assert old.files.read("/kept") == "yes"


def test_get_host_reaches_a_guest_port(fresh):
    fresh.run_code("import socket; server = socket.create_server(('127.0.0.1', 8000))")
    host, port = fresh.get_host(8000).split(":")
    assert fresh.get_host(8000) == f"127.0.0.1:{port}"
    with socket.create_connection((host, port), PATIENCE) as client:
        client.sendall(b"!")
        assert fresh.run_code("server.accept()[0].recv(1)").text == "b'!'"
