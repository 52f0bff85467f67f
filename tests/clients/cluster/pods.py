"""Runs a pod's container under runc, as a kubelet and its runtime would.

A node is a mount namespace and a directory that stands for its `/`. Pods share the test's network.
"""

import json
import os
import secrets
import stat
import subprocess
from pathlib import Path

from servers import Server, program, run
from trees import PATIENCE, PROJECT

IMAGE = PROJECT / "target/cluster/image"
PROPAGATION = {None: "rprivate", "HostToContainer": "rslave", "Bidirectional": "rshared"}
# Of the node's devices, which a privileged container has all of, these are the ones that forkd opens.
DEVICES = ["/dev/fuse", "/dev/kvm", "/dev/net/tun"]


class Node(Server):
    def __init__(self, directory):
        self.directory = directory
        # As under systemd, its mounts are shared.
        script = (
            'mount --bind "$0" "$0" && mount --make-shared "$0" && echo up && exec sleep infinity'
        )
        super().__init__(directory / "log", "unshare", "--mount", "sh", "-c", script, directory)
        self.until("the node is up", lambda: "up" in self.log.read_text().split())
        self.enter = ["nsenter", "--mount", f"--target={self.process.pid}"]
        self.runc = [*self.enter, program("runc"), f"--root={directory}/runc"]

    def host_path(self, path):
        return self.directory / "host" / path.lstrip("/")

    def mounts(self):
        table = Path(f"/proc/{self.process.pid}/mounts").read_text().splitlines()
        top = str(self.host_path("/"))
        return [line.split()[1].removeprefix(top) for line in table if f" {top}/" in line]


def privileges():
    """All the capabilities that this process could pass on, and the devices."""
    names = run("setpriv", "--dump").split("Capability bounding set: ")[1].split()[0].split(",")
    capabilities = [f"CAP_{name.upper()}" for name in names]
    devices = [
        {"path": path, "type": "c", "fileMode": stat.S_IMODE(found.st_mode)}
        | {"major": os.major(found.st_rdev), "minor": os.minor(found.st_rdev)}
        for path, found in ((path, os.stat(path)) for path in DEVICES if os.path.exists(path))
    ]
    return dict.fromkeys(["bounding", "effective", "permitted"], capabilities), devices


class Container(Server):
    """The one container of the pod `spec`, on a private copy of the files `rootfs`."""

    def __init__(self, node, spec, rootfs, image):
        (self.spec,), self.node, self.pod = spec["containers"], node, spec
        self.name = f"forkd-test-{secrets.token_hex(4)}"
        self.bundle = node.directory / self.name
        for name in ["rootfs", "upper", "work"]:
            (self.bundle / name).mkdir(parents=True)
        layers = f"lowerdir={rootfs},upperdir={self.bundle}/upper,workdir={self.bundle}/work"
        run(*node.enter, "mount", "-t", "overlay", "-o", layers, "overlay", self.bundle / "rootfs")
        (self.bundle / "config.json").write_text(json.dumps(self.config(image)))
        super().__init__(self.bundle / "log", *node.runc, "run", "-b", self.bundle, self.name)

    def config(self, image):
        security = self.pod["securityContext"] | self.spec["securityContext"]
        privileged = security.get("privileged", False)
        capabilities, devices = privileges() if privileged else ({}, [])
        mounts = [self.mount(mount) for mount in self.spec["volumeMounts"]]
        shares = any("rshared" in mount["options"] for mount in mounts)
        namespaces = ["mount", "ipc", "uts"] + ([] if self.pod.get("hostPID") else ["pid"])
        access = "rw" if privileged else "ro"
        return {
            "ociVersion": "1.0.2",
            "root": {"path": "rootfs", "readonly": security.get("readOnlyRootFilesystem", False)},
            "process": {
                "args": (self.spec.get("command") or image["Entrypoint"])
                + self.spec.get("args", []),
                "env": ["PATH=/usr/sbin:/usr/bin:/sbin:/bin", *image.get("Env", [])]
                + [f"{each['name']}={each.get('value', '')}" for each in self.spec["env"]],
                "cwd": "/",
                "user": {
                    "uid": security["runAsUser"],
                    "gid": security.get("runAsGroup", 0),
                    "additionalGids": security.get("supplementalGroups", []),
                },
                "capabilities": capabilities,
                "noNewPrivileges": not security.get("allowPrivilegeEscalation", True),
            },
            "mounts": [
                {"destination": "/proc", "type": "proc", "source": "proc"},
                {
                    "destination": "/dev",
                    "type": "tmpfs",
                    "source": "tmpfs",
                    "options": ["mode=755"],
                },
                {"destination": "/dev/pts", "type": "devpts", "source": "devpts"},
                {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": [access]},
                {"destination": "/sys/fs/cgroup", "type": "cgroup", "options": [access]},
                *mounts,
            ],
            "linux": {
                "namespaces": [{"type": kind} for kind in namespaces],
                "rootfsPropagation": "rshared" if shares else "rslave",
                "devices": devices,
                "resources": {"devices": [{"allow": privileged, "access": "rwm"}]},
            },
        }

    def mount(self, mount):
        (volume,) = [each for each in self.pod["volumes"] if each["name"] == mount["name"]]
        where = {"destination": mount["mountPath"]}
        if "hostPath" not in volume:
            assert "emptyDir" in volume or volume["secret"]["optional"]
            return where | {"type": "tmpfs", "source": "tmpfs", "options": []}
        source = self.node.host_path(volume["hostPath"]["path"])
        source.mkdir(mode=0o755, parents=True, exist_ok=True)
        options = ["rbind", PROPAGATION[mount.get("mountPropagation")]]
        return where | {"type": "bind", "source": str(source), "options": options}

    def attempt(self, *command):
        command = [*self.node.runc, "exec", self.name, *command]
        return subprocess.run(
            command, input="", capture_output=True, text=True, check=False, timeout=PATIENCE
        )

    def shell(self, script, *arguments):
        done = self.attempt("sh", "-ec", script, "sh", *arguments)
        assert done.returncode == 0, done.stderr + self.log.read_text()
        return done.stdout.strip()

    def read(self, path):
        return self.shell('cat "$1"', path)

    def passes(self, probe):
        return self.attempt(*self.spec[probe]["exec"]["command"]).returncode == 0

    def until_passes(self, probe):
        self.until(f"its {probe} passes", lambda: self.passes(probe))

    def wait(self):
        """Gives its exit status. As in a runtime, what its main process left is killed."""
        status = self.process.wait(PATIENCE)
        self.kill()
        return status

    def delete(self):
        """Stops it as the deletion of its pod does."""
        hook = self.attempt(*self.spec["lifecycle"]["preStop"]["exec"]["command"])
        assert hook.returncode == 0, hook.stderr
        run(*self.node.runc, "kill", self.name, "TERM")
        return self.wait()

    def kill(self):
        # It fails if the container has gone already.
        subprocess.run(
            [*self.node.runc, "kill", "--all", self.name, "KILL"], capture_output=True, check=False
        )
        self.process.wait(PATIENCE)
