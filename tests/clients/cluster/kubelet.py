"""Stands in for the kubelet: takes the stored pods from kube-apiserver, and starts them on a node."""

import contextlib
import json
import shutil

from pods import IMAGE, Container, Node

SLEEP = ["sleep", "100000"]


class Cluster:
    def __init__(self, api, node, box, busybox):
        self.api, self.node, self.box, self.busybox, self.started = api, node, box, busybox, []

    def start(self, *description):
        self.started.append(Container(self.node, *description))
        return self.started[-1]

    def start_daemon(self, pull, *options):
        spec = self.api.get("forkd", "daemonset/forkd")["spec"]["template"]["spec"]
        (container,) = spec["containers"]
        next(each for each in container["env"] if each["name"] == "FORKD_PULL")["value"] = pull
        container["env"].append({"name": "FORKD_VMM", "value": "qemu"})
        container["args"] += ["--start-timeout", "5m", *options]
        image = json.loads((IMAGE / "config.json").read_text())["OCIv1"]["config"]
        return self.start(spec, IMAGE / "rootfs", image)

    def daemon(self):
        daemon = self.start_daemon(f"box={self.box}")
        for probe in ["startupProbe", "livenessProbe", "readinessProbe"]:
            daemon.until_passes(probe)
        return daemon

    def example(self, command=None, **security):
        spec = self.api.get("forkd-example", "pod/hello")["spec"]
        (volume,) = spec["volumes"]
        claim = self.api.get("forkd-example", "pvc", volume["persistentVolumeClaim"]["claimName"])
        bound = self.api.get("forkd-example", "pv", claim["spec"]["volumeName"])
        volume["hostPath"] = bound["spec"]["hostPath"]
        spec["securityContext"] |= security
        spec["containers"][0] |= {"command": command} if command else {}
        return self.start(spec, self.busybox, {})

    def client(self, **security):
        """The example pod, idle."""
        client = self.example(SLEEP, **security)
        client.until("it runs", lambda: client.attempt("true").returncode == 0)
        return client


@contextlib.contextmanager
def scheduled(api, directory, box, busybox):
    with Node(directory) as node:
        cluster = Cluster(api, node, box, busybox)
        try:
            yield cluster
        finally:
            for container in cluster.started:
                container.kill()
    shutil.rmtree(directory)
