"""A real kube-apiserver and its etcd. There is no scheduler, controller or kubelet."""

import contextlib
import json
import secrets
import subprocess

from servers import Server, free_port, listens, program, run
from trees import PROJECT

MANIFESTS = PROJECT / "packaging/kubernetes"


class Api:
    def __init__(self, directory, port, token):
        self.command = [
            program("kubectl"),
            "--kubeconfig=/dev/null",
            f"--cache-dir={directory}/cache",
            f"--server=https://127.0.0.1:{port}",
            f"--certificate-authority={directory}/apiserver.crt",
            f"--token={token}",
        ]

    def attempt(self, *arguments, given=None):
        text = json.dumps(given) if given else ""
        return subprocess.run(
            [*self.command, *arguments], input=text, capture_output=True, text=True, check=False
        )

    def kubectl(self, *arguments):
        return run(*self.command, "--warnings-as-errors", *arguments)

    def get(self, namespace, *what):
        """An object as the server stored it, with its defaults."""
        return json.loads(self.kubectl("get", "-n", namespace, *what, "-o", "json"))

    def refusal(self, manifest):
        """Why the server would not create this, or None."""
        done = self.attempt(
            "create", "--dry-run=server", "--validate=strict", "-f", "-", given=manifest
        )
        return done.stderr if done.returncode else None

    def install(self):
        self.kubectl("apply", "--validate=strict", "-k", MANIFESTS)
        self.kubectl("apply", "--validate=strict", "-f", MANIFESTS / "example/access.yaml")
        # The controller manager would make these.
        for namespace in ["forkd", "forkd-example"]:
            self.kubectl("create", "serviceaccount", "default", "-n", namespace)
        self.kubectl("apply", "--validate=strict", "-k", MANIFESTS / "example")


@contextlib.contextmanager
def started(directory):
    key, tokens, token = directory / "accounts.key", directory / "tokens.csv", secrets.token_hex()
    run("openssl", "genrsa", "-out", key, "2048")
    tokens.write_text(f"{token},admin,admin,system:masters\n")
    port, etcd_port = free_port(), free_port()
    clients, peers = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{free_port()}"
    with Server(
        directory / "etcd.log",
        program("etcd"),
        f"--data-dir={directory}/etcd",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    ) as etcd:
        etcd.until("etcd listens", lambda: listens(etcd_port))
        with Server(
            directory / "apiserver.log",
            program("kube-apiserver"),
            f"--etcd-servers={clients}",
            f"--cert-dir={directory}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            # It would refuse to publish a loopback address.
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--service-account-issuer=https://127.0.0.1:{port}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        ) as server:
            api = Api(directory, port, token)
            server.until("kube-apiserver listens", lambda: listens(port))
            server.until("it is ready", lambda: api.attempt("get", "--raw=/readyz").stdout == "ok")
            yield api
