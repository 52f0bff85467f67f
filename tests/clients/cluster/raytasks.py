"""The functions that test_ray.py submits. Ray's workers import this."""

import os

from forkdfs import SandboxException
from forkdfs.ray import ClusterError, publish
from trees import eventually


def shell(sandbox, command):
    return os.environ["NODE"], sandbox.commands.run(command).stdout.strip()


def arrive(notes):
    (notes / os.urandom(8).hex()).touch()


def meet(sandbox, notes, count, command):
    """Goes on only once `count` tasks are running at the same time."""
    arrive(notes)
    eventually("all have arrived", lambda: len(os.listdir(notes)) >= count)
    return shell(sandbox, command)


def hang_on_a(sandbox, notes, swallow=False):
    """On the node `a` it forks its sandbox and never ends by itself."""
    if os.environ["NODE"] == "a":
        sandbox.fork()
        sleeper = sandbox.commands.run("sleep 100000", background=True, timeout=0)
        arrive(notes)
        try:
            sleeper.wait()
        except SandboxException:
            if not swallow:
                raise
            return "a", "a wrong answer"
    return shell(sandbox, "cat /mark")


def fail(sandbox, notes, how):
    arrive(notes)
    if how == "killed":
        sandbox.kill()
    if how == "own":
        raise ClusterError("the task's own")
    sandbox.commands.run("echo broken >&2; exit 3")


def prepare(sandbox, reference, text):
    """Leaves `text` in a file and in the memory of a process, and publishes that."""
    sandbox.files.write("/mark", text)
    holder = "mkfifo /ask; kept=$(cat /mark); while :; do echo $kept >/ask; sleep 1; done"
    sandbox.commands.run(holder, background=True, timeout=0)
    sandbox.commands.run("until [ -p /ask ]; do sleep 0.1; done")
    (sandbox.path / "ctl").write_text("env ONLY_HERE=1")
    return publish(sandbox, reference)


def fail_to_publish(sandbox, reference):
    try:
        publish(sandbox, reference)
    except ClusterError as error:
        return str(error), shell(sandbox, "echo alive")[1]
