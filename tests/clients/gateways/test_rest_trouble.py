"""Bad requests, and clients that go away. None may leave anything behind."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from gateways import serving
from trees import PATIENCE, eventually

SLEEP = {"args": ["sleep", "4242"], "timeout_secs": 4242}


@pytest.mark.parametrize(
    "status, body, cause",
    [
        (400, b'{"snapshot_tag": "tiny"', "EOF"),
        (400, b'{"snapshot_tag": "tiny"} x', "trailing"),
        (400, b'{"snapshot_tag": "\xff"}', "snapshot_tag"),
        (400, b'["tiny"]', "object"),
        (400, b"", "snapshot_tag"),
        (400, b'{"snapshot_tag": "tiny", "n": "2"}', "n: invalid type"),
        (400, b'{"snapshot_tag": "tiny", "n": 0}', "1 to 1000"),
        (400, b'{"snapshot_tag": "tiny", "n": 1001}', "1 to 1000"),
        (400, b'{"snapshot_tag": "../tree/tiny"}', "invalid name"),
        (404, b'\xef\xbb\xbf{"snapshot_tag": "typo"}', "no snapshot typo"),
        (409, b'{"snapshot_tag": "tiny", "n": 2, "memory_limit_mib": 1}', "memory"),
        pytest.param(413, b'{"snapshot_tag": "tiny"}' + b" " * (20 << 20), "--max-body", id="huge"),
    ],
)
def test_a_bad_fork_makes_nothing(api, tidy, status, body, cause):
    assert cause in api.refusal(status, "POST", "/v1/sandboxes", data=body)
    assert tidy.children("tiny") == []


def test_bad_names_routes_and_jobs_are_refused(box, api, tidy):
    for id in ["nope", "tiny:nope", "nope:nope", f"{box.id}:nope"]:
        assert "no sandbox" in api.refusal(404, "POST", f"/v1/sandboxes/{id}/exec", SLEEP)
    for route in ["sandboxes/tiny:", "snapshots/", "workspaces/"]:
        for name in ["..", "..%2Ftiny", "%2E%2E", ".clone", "a%00", "%FF", "a%0Akill"]:
            with api.begin("DELETE", f"/v1/{route}{name}") as connection:
                assert connection.recv(12) == b"HTTP/1.1 400", (route, name)
    for tag in ["../x", "x full", "x\nhibernate", ""]:
        assert "invalid name" in box.post(400, "branch", tag=tag)["error"]
        assert "invalid name" in box.post(400, "restore", snapshot_tag=tag)["error"]
    for change, cause in [
        ({"args": []}, "args is empty"),
        ({"args": None}, "args is missing"),
        ({"args": "ls -l"}, "args: invalid type"),
        ({"args": ["a\0b"]}, "NUL"),
        ({"timeout_secs": 0}, "timeout_secs"),
        ({"env": {"A=B": "c"}}, "="),
        ({"env": {"A B": "c"}}, "variable's name"),
        ({"env": {"A": "x" * 200_000}}, "KiB"),
        ({"stdin": "?", "encoding": "base64"}, "base64"),
    ]:
        assert cause in box.post(400, "exec", **SLEEP | change)["error"]
    assert "route" in api.refusal(404, "GET", "/v2")
    assert "PUT" in api.refusal(405, "PUT", "/v1/sandboxes")
    eventually("no job is left", lambda: not os.listdir(box.path(tidy) / "jobs"))


def settle(gateway, tree):
    eventually("the gateway lets go of the tree", lambda: not gateway.files_open_in(tree))


@pytest.mark.parametrize("verb", ["exec", "exec/stream"])
def test_a_job_ends_with_its_client(box, api, tidy, verb):
    with api.begin("POST", f"{box.route}/{verb}", SLEEP):
        eventually("the job runs", lambda: "sleep 4242" in box.sh("ps"))
    eventually("the job is killed", lambda: "sleep 4242" not in box.sh("ps"))
    settle(api, tidy)
    eventually("no job is left", lambda: not os.listdir(box.path(tidy) / "jobs"))
    line = {"operation": f"POST {box.route}/{verb}", "outcome": "interrupted"}
    eventually("it is logged", lambda: any(line.items() <= each.items() for each in api.audit()))


def test_a_job_ends_with_its_gateway(box, tidy):
    with serving(tidy) as doomed, doomed.begin("POST", f"{box.route}/exec", SLEEP):
        eventually("the job runs", lambda: "sleep 4242" in box.sh("ps"))
        doomed.process.kill()
        eventually("the job is killed", lambda: "sleep 4242" not in box.sh("ps"))


@pytest.mark.parametrize("leaver", ["client", "gateway"])
def test_sandboxes_that_nobody_was_told_of_are_removed(api, tidy, leaver):
    # Children of this snapshot cannot finish starting for a while.
    source, hook = api.fork(), "/etc/forkd/after-fork.d/slow"
    source.file(204, "PUT", hook, b"#!/bin/sh\nsleep 1000\n", mode="755")
    source.post(201, "branch", tag="slow")
    with serving(tidy) as own:
        fork = own.begin("POST", "/v1/sandboxes", {"snapshot_tag": "slow", "n": 3})
        workspace = own.begin("POST", "/v1/workspaces", {"snapshot_tag": "slow", "name": "w"})
        with fork, workspace:
            eventually("they are forked", lambda: len(tidy.children("slow")) == 4)
            if leaver == "gateway":
                own.process.send_signal(signal.SIGTERM)
                assert own.process.wait(PATIENCE) == 0
        eventually("they are removed", lambda: tidy.children("slow") == [])


def test_a_guest_that_hangs_keeps_no_thread_of_a_client_that_left(box, api, tidy):
    (box.path(tidy) / "ctl").write_text("pause")
    requests = [
        api.begin("GET", f"{box.route}/files?path=/etc/passwd"),
        api.begin("GET", f"{box.route}/entries?path=/bin"),
        api.begin("PUT", f"{box.route}/files?path=/tmp/new", b"text"),
        api.begin("POST", f"{box.route}/exec", SLEEP),
    ]
    home = str(box.path(tidy))
    eventually("all wait", lambda: api.files_open_in(tidy).count(home) == len(requests))
    assert api.ask(200, "GET", box.route)["state"] == "paused"
    for connection in requests:
        connection.close()
    settle(api, tidy)


def test_half_an_upload_changes_nothing(box, api, tidy):
    box.file(204, "PUT", "/work/file", b"old")
    with api.begin("PUT", f"{box.route}/files?path=/work/file", b"half", length=1000):
        eventually("it has begun", lambda: len(box.sh("ls -A /work").split()) == 2)
    settle(api, tidy)
    assert box.sh("ls -A /work; cat /work/file") == "file\nold"


@pytest.mark.slow
def test_64_clients_each_fork_use_and_remove_a_sandbox(api, tidy):
    def client(_):
        box = api.fork()
        name = box.sh("hostname")
        box.remove()
        return f"tiny:{name}" == f"{box.id}\n"

    with ThreadPoolExecutor(64) as pool:
        assert all(pool.map(client, range(64)))
    assert tidy.children("tiny") == []
