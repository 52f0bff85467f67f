"""Real servers on loopback, which end with the tests."""

import os
import re
import shutil
import socket
import subprocess

from trees import PROJECT, eventually

# Such a process ends with pytest, however that ends.
MORTAL = ["setpriv", "--pdeathsig", "KILL"]
# Killing this process ends everything that the command started.
CONTAINED = [*MORTAL, "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]


def program(name):
    found = shutil.which(name) or shutil.which(name, path=PROJECT / "target/tools")
    assert found, f"{name} is missing; `make test` or `make test-cluster` installs it"
    return found


def run(*command, **options):
    """Runs a command that must succeed, and gives its stdout."""
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, f"{command}: {done.stderr}"
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def children(pid):
    done = subprocess.run(
        ["ps", "-o", "pid=", "--ppid", str(pid)], capture_output=True, check=False
    )
    return done.stdout.split()


def busybox_root(root):
    """Makes a root directory that holds only BusyBox."""
    (root / "bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", root / "bin")
    for applet in set(run("/bin/busybox", "--list").split()) - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")
    # The same times in every run, so that a guest's image comes from the cache.
    for path in [root, *root.rglob("*")]:
        os.utime(path, (1700000000, 1700000000), follow_symlinks=False)
    return root


class Server:
    def __init__(self, log, *command, env=None):
        self.log = log
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [*MORTAL, *command], stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env
            )

    def until(self, what, holds):
        def has_happened():
            assert self.process.poll() is None, f"it ended before this: {what}"
            return holds()

        try:
            eventually(what, has_happened)
        except AssertionError as error:
            error.add_note(self.log.read_text())
            raise

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class Registry(Server):
    def __init__(self, directory):
        port = free_port()
        self.repository = f"127.0.0.1:{port}/team/envs"
        config = directory / "config.yml"
        config.write_text(
            "version: 0.1\n"
            f"storage: {{filesystem: {{rootdirectory: {directory}/data}}}}\n"
            f"http: {{addr: '127.0.0.1:{port}'}}\n"
        )
        super().__init__(directory / "log", program("docker-registry"), "serve", config)
        self.until("the registry listens", lambda: listens(port))

    def downloads(self, kind):
        """What has been fetched so far, of `blobs` or of `manifests`, from its access log."""
        return re.findall(rf'"GET /v2/team/envs/{kind}/(\S+) HTTP/1.1" 200', self.log.read_text())
