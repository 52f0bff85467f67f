"""A real Ray cluster on loopback: a head without forkd, and nodes that each have a tree."""

import contextlib
import itertools
import json
import os
import secrets
import tempfile
from pathlib import Path

import ray
from sdk_wheel import installed
from servers import CONTAINED, Server, free_port, program
from trees import PATIENCE, eventually

HERE = Path(__file__).parent
ADDRESS = "127.0.0.1"
# Each node has its own range. Nothing else is in this network namespace.
PORTS = itertools.count(11000, 500)
AGENTS = ["dashboard-agent-listen", "dashboard-agent-grpc", "metrics-export", "runtime-env-agent"]
# Ray counts these by asking drivers and, for some, a cloud's metadata service.
NO_ACCELERATORS = dict.fromkeys(
    set(ray._private.accelerators.get_all_accelerator_resource_names()) - {"GPU"}, 0
)


def settings(home):
    """The environment that keeps Ray to loopback, and its files to `home`."""
    # Without this file Ray asks metadata services which cloud it is in, whatever else is set.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        # Where it reports that reports are off.
        "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{free_port()}/",
        "RAY_TMPDIR": str(home),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        # A node is dead after five checks, a second apart, that are refused or take a minute.
        "RAY_health_check_period_ms": "1000",
        "RAY_health_check_timeout_ms": "60000",
        "RAY_raylet_start_wait_time_s": str(PATIENCE),
        # Every worker would otherwise compile Ray again.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPATH": f"{HERE}/raysite:{installed()}:{HERE}:{HERE.parent}",
    }


class RayNode(Server):
    """It has a PID namespace, so killing it kills its workers too, as a power cut would."""

    def __init__(self, home, name, env, resources, *options):
        first = next(PORTS)
        super().__init__(
            home / f"{name}.log",
            *CONTAINED,
            program("ray"),
            "start",
            "--block",
            "--disable-usage-stats",
            f"--node-ip-address={ADDRESS}",
            "--num-gpus=0",
            f"--resources={json.dumps(NO_ACCELERATORS | resources)}",
            f"--object-store-memory={100 << 20}",
            # A raylet gives up on an agent that takes 15 s to say which port it chose.
            *(f"--{agent}-port={first + offset}" for offset, agent in enumerate(AGENTS)),
            f"--min-worker-port={first + len(AGENTS)}",
            f"--max-worker-port={first + 499}",
            *options,
            env=env | {"HOME": str(home)},
        )


class Ray:
    def __init__(self, home, port):
        self.home, self.port, self.nodes = home, port, {}

    def join(self, name, tree):
        """Adds a node with room for two tasks, the resource `name`, and NODE in its environment."""
        self.nodes[name] = RayNode(
            self.home,
            name,
            tree.env | {"NODE": name},
            {"forkd": 2, name: 100},
            f"--address={ADDRESS}:{self.port}",
            "--num-cpus=2",
        )
        self.nodes[name].until(f"{name} has joined", lambda: name in ray.cluster_resources())

    def kill(self, name):
        self.nodes.pop(name).kill()
        eventually(f"{name} has left", lambda: name not in ray.cluster_resources())


@contextlib.contextmanager
def started(patch):
    # Short, because Ray's sockets are under it.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as directory:
        home, port = Path(directory), free_port()
        for name, value in settings(home).items():
            patch.setenv(name, value)
        # For this process, what raysite does for the others.
        patch.setattr("ray._private.services.node_ip_address_from_perspective", lambda *_: ADDRESS)
        options = ["--head", f"--port={port}", "--num-cpus=0", "--include-dashboard=false"]
        with RayNode(home, "head", dict(os.environ), {}, *options) as head:
            head.until("Ray has started", lambda: "runtime started" in head.log.read_text())
            ray.init(f"{ADDRESS}:{port}", _node_ip_address=ADDRESS)
            cluster = Ray(home, port)
            try:
                yield cluster
            finally:
                ray.shutdown()
                for node in cluster.nodes.values():
                    node.kill()
        logs = [*home.rglob("*.log"), *home.rglob("*.err")]
        searches = [log for log in logs if b"external connectivity" in log.read_bytes()]
        assert not searches, "Ray looked for an address beyond loopback"
