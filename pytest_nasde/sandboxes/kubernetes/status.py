"""What a pod's status means for its trial."""

import re

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.sandboxes.kubernetes.cluster import Json
from pytest_nasde.sandboxes.kubernetes.manifest import CONTAINER

_CANNOT_PULL = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
_CANNOT_START = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError", "StartError"}
_PASSING_TROUBLE = re.compile(r"toomanyrequests|too many requests|timeout|connection reset|\b50[234] |\bEOF\b", re.I)
_OWN_STORAGE = re.compile(r"ephemeral local storage usage exceeds|exceeded its local ephemeral storage limit")


def is_running(pod: Json) -> bool:
    return "running" in _state(pod)


def unscheduled_because(pod: Json) -> str | None:
    if pod["spec"].get("nodeName"):
        return None
    return str(_condition(pod, "PodScheduled").get("message") or "the scheduler has not placed it")


def fault_of(pod: Json | None) -> InfrastructureError | None:
    """Why the pod is of no more use, or never will be."""
    if pod is None:
        return InfrastructureError(Fault.ENGINE, "the pod was deleted or evicted")
    status, state = pod.get("status", {}), _state(pod)
    ended, waiting = state.get("terminated", {}), state.get("waiting", {})
    if ended.get("reason") == "OOMKilled":
        return InfrastructureError(Fault.MEMORY, "the kernel killed the pod for lack of memory")
    if _OWN_STORAGE.search(status.get("message", "")):
        return InfrastructureError(Fault.DISK, f"{status['message'].strip()} Raise environment.storage_mb")
    if status.get("reason") == "DeadlineExceeded":
        return InfrastructureError(Fault.SETUP, "the pod outlived its deadline")
    if (disruption := _condition(pod, "DisruptionTarget")).get("status") == "True":
        return InfrastructureError(Fault.ENGINE, f"the pod was evicted: {_said(disruption)}")
    if pod["metadata"].get("deletionTimestamp"):
        return InfrastructureError(Fault.ENGINE, "the pod was deleted")
    # The node limits how many pulls begin each second, and tries again by itself.
    if waiting.get("reason") in _CANNOT_PULL and "QPS exceeded" not in _said(waiting):
        kind = Fault.DOWNLOAD if _PASSING_TROUBLE.search(_said(waiting)) else Fault.BUILD
        remedy = "check kubernetes.registry and kubernetes.image_pull_secrets"
        return InfrastructureError(kind, f"the node cannot pull the image; {remedy}: {_said(waiting)}")
    if (stuck := waiting or ended).get("reason") in _CANNOT_START:
        return InfrastructureError(Fault.SETUP, f"the pod cannot start: {_said(stuck)}")
    if ended or status.get("phase") in {"Failed", "Succeeded"}:
        return InfrastructureError(Fault.ENGINE, f"the pod ended: {_said(status) or _said(ended)}")
    # Only the control plane, which has stopped hearing from the node, calls a pod of ready containers unready.
    is_ready = {kind: _condition(pod, kind).get("status") for kind in ("ContainersReady", "Ready")}
    is_disowned = is_ready == {"ContainersReady": "True", "Ready": "False"} and not pod["spec"].get("readinessGates")
    if is_disowned or status.get("phase") == "Unknown":
        return InfrastructureError(Fault.ENGINE, f"the pod's node {pod['spec'].get('nodeName')} was lost")
    return None


def _state(pod: Json) -> Json:
    containers = pod.get("status", {}).get("containerStatuses", [])
    return next((container.get("state", {}) for container in containers if container["name"] == CONTAINER), {})


def _condition(pod: Json, kind: str) -> Json:
    return next((entry for entry in pod.get("status", {}).get("conditions", []) if entry["type"] == kind), {})


def _said(entry: Json) -> str:
    return ": ".join(filter(None, (entry.get("reason"), entry.get("message"))))
