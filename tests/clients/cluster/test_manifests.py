"""The manifests, against a real kube-apiserver."""

import pytest
import yaml
from apiserver import MANIFESTS
from servers import run
from trees import BINARY

pytestmark = pytest.mark.slow


def written(name):
    return yaml.safe_load((MANIFESTS / name).read_text())


def daemon_pod(namespace):
    """The pod that the DaemonSet's controller would ask for."""
    template = written("daemonset.yaml")["spec"]["template"]
    metadata = template["metadata"] | {"name": "trial", "namespace": namespace}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def example_pod():
    pod = written("example/pod.yaml")
    pod["metadata"]["name"] = "trial"
    return pod


def test_everything_is_stored_and_no_secret_is(api):
    kinds = "daemonsets,pods,persistentvolumeclaims,persistentvolumes,secrets"
    assert sorted(api.kubectl("get", "--all-namespaces", kinds, "-o", "name").split()) == [
        "daemonset.apps/forkd",
        "persistentvolume/forkd-example",
        "persistentvolumeclaim/forkd",
        "pod/hello",
    ]


def test_the_image_has_the_version_of_forkd():
    image = daemon_pod("forkd")["spec"]["containers"][0]["image"]
    assert image.split(":")[-1] == run(BINARY, "--version").split()[-1]


def test_a_misspelt_field_would_be_refused(api):
    daemons = written("daemonset.yaml")
    daemons["metadata"]["name"] = "trial"
    assert api.refusal(daemons) is None
    daemons["spec"]["template"]["spec"]["hostPid"] = True
    assert 'unknown field "spec.template.spec.hostPid"' in api.refusal(daemons)


def test_the_daemon_is_admitted_only_in_its_own_namespace(api):
    assert api.refusal(daemon_pod("forkd")) is None
    assert 'violates PodSecurity "restricted' in api.refusal(daemon_pod("forkd-example"))


def test_the_daemon_cannot_do_without_privilege(api):
    pod = daemon_pod("forkd")
    pod["spec"]["containers"][0]["securityContext"] = {"capabilities": {"add": ["SYS_ADMIN"]}}
    assert "Bidirectional mount propagation is available only to privileged" in api.refusal(pod)


def test_a_restricted_pod_may_have_the_claim_but_not_the_host_path(api):
    pod = example_pod()
    assert api.refusal(pod) is None
    pod["spec"]["volumes"] = [{"name": "forkd", "hostPath": {"path": "/run/forkd"}}]
    assert 'restricted volume type "hostPath"' in api.refusal(pod)
