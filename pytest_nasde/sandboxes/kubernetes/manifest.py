"""The pod that a trial asks for. Nothing from the host's variables is in it."""

import math
from collections.abc import Mapping

from pytest_nasde.benchmark.task import Task
from pytest_nasde.sandboxes.docker.engine import RUN_LABEL
from pytest_nasde.sandboxes.kubernetes.cluster import Json
from pytest_nasde.sandboxes.proxy.driver import proxy_command
from pytest_nasde.sandboxes.proxy.loopback import LOOPBACK

CONTAINER = "main"
PROXY = "proxy"

# Process 1 waits for its script, so that the task's variables need not be in the spec. Kubernetes reads $$ as $.
_AWAIT_SCRIPT = 'read -r size && eval "$$(head -c "$$size")"'
_STAY_PUT = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}


def first_input(script: str) -> bytes:
    """What makes process 1 run the script."""
    data = script.encode(errors="surrogateescape")
    return b"%d\n%s" % (len(data), data)


def pod_manifest(
    task: Task,
    *,
    name: str,
    run_id: str,
    image: str,
    arch: str,
    lifetime_sec: float,
    variables: Mapping[str, str],
    proxy_image: str | None = None,
) -> Json:
    settings = task.project.config.kubernetes
    container = {
        "name": CONTAINER,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["/bin/sh", "-c", _AWAIT_SCRIPT],
        "workingDir": "/",
        "env": [{"name": key, "value": value.replace("$", "$$")} for key, value in variables.items()],
        "stdin": True,
        "stdinOnce": True,
        "resources": _resources(task),
        # `exec` has no choice of user, so every shell starts as root and steps down.
        "securityContext": {"runAsUser": 0, "runAsGroup": 0, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    spec = {
        "containers": [container, *([_proxy(proxy_image, _resources(task))] if proxy_image else [])],
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "activeDeadlineSeconds": math.ceil(lifetime_sec),
        "terminationGracePeriodSeconds": 0,
        "nodeSelector": {"kubernetes.io/os": "linux", "kubernetes.io/arch": arch, **settings.node_selector},
        "tolerations": [toleration.model_dump(exclude_none=True) for toleration in settings.tolerations],
        "imagePullSecrets": [{"name": secret} for secret in settings.image_pull_secrets],
        "runtimeClassName": settings.runtime_class,
        "priorityClassName": settings.priority_class,
        "affinity": _affinity(task),
    }
    metadata = {
        "name": name,
        "labels": {**settings.labels, "app.kubernetes.io/managed-by": "pytest-nasde", RUN_LABEL: run_id},
        "annotations": {**_STAY_PUT, **settings.annotations, "pytest-nasde.task": task.name},
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _proxy(image: str, main: Json) -> Json:
    """A container of its own, as the task's image may have no Python. It shares only the pod's network."""
    amounts = {"cpu": "250m" if "cpu" in main["limits"] else "50m", "memory": "128Mi", "ephemeral-storage": "16Mi"}
    return {
        "name": PROXY,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": [word.replace("$", "$$") for word in proxy_command(LOOPBACK)],
        "stdin": True,
        "stdinOnce": True,
        # Whatever `main` states, so that the pod keeps its class of service and a quota accepts it.
        "resources": {kind: {key: amounts[key] for key in amounts if key in main[kind]} for kind in main},
        "securityContext": {
            "runAsUser": 65534,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def _resources(task: Task) -> Json:
    """A request equals its limit, so that what a trial gets does not depend on its neighbours."""
    environment, settings = task.config.environment, task.project.config.kubernetes

    def quantities(cpus: float | None, memory_mb: int | None, storage_mb: int | None = None) -> dict[str, str]:
        amounts = {
            "cpu": (math.ceil((cpus or 0) * 1000), "m"),
            "memory": (memory_mb, "Mi"),
            "ephemeral-storage": (storage_mb, "Mi"),
            settings.gpu_resource: (environment.gpus, ""),
        }
        return {resource: f"{amount}{unit}" for resource, (amount, unit) in amounts.items() if amount}

    limits = quantities(environment.cpus, environment.memory_limit_mb, environment.storage_mb or environment.storage)
    return {"limits": limits, "requests": quantities(settings.default_cpus, settings.default_memory_mb) | limits}


def _affinity(task: Task) -> Json | None:
    environment, label = task.config.environment, task.project.config.kubernetes.gpu_type_label
    if not (environment.gpus and environment.gpu_types and label):
        return None
    term = {"matchExpressions": [{"key": label, "operator": "In", "values": environment.gpu_types}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
