"""One pod, from the wait for a node to its removal, and what its status means for the trial."""

import re
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.sandboxes.kubernetes.cluster import Cluster, Json, Refused
from pytest_nasde.sandboxes.kubernetes.manifest import CONTAINER, PROXY
from pytest_nasde.sandboxes.kubernetes.streams import Stream

_WATCH_INTERVAL_SEC = 10
_STATUS_LAG_SEC = 10

_CANNOT_PULL = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
_CANNOT_START = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError", "StartError"}
_PASSING_TROUBLE = re.compile(r"toomanyrequests|too many requests|timeout|connection reset|\b50[234] |\bEOF\b", re.I)
_OWN_STORAGE = re.compile(r"ephemeral local storage usage exceeds|exceeded its local ephemeral storage limit")


class Pod:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.name = f"nasde-{secrets.token_hex(8)}"
        self.fault: InfrastructureError | None = None
        self._streams: list[Stream] = []
        self._removed = threading.Event()

    @property
    def cut_connections(self) -> int:
        return sum(stream.was_cut for stream in self._streams)

    def start(self, manifest: Json, report: Callable[[str], None], *, queue_sec: float, pull_sec: float) -> None:
        began, placed, created = time.monotonic(), 0.0, False
        while True:
            try:
                if not created:
                    self.cluster.create_pod(manifest)
                    created = True
                pod = self.cluster.read_pod(self.name)
                if fault := fault_of(pod):
                    raise fault
                assert pod
                if is_running(pod):
                    break
                obstacle = unscheduled_because(pod)
            except Refused as error:
                if not error.is_over_quota:
                    raise
                obstacle = str(error)
            now = time.monotonic()
            if obstacle and now - began > queue_sec:
                raise InfrastructureError(
                    Fault.SETUP, f"no room for the pod in {queue_sec:g} s (kubernetes.queue_timeout_sec): {obstacle}"
                )
            if not obstacle and now - (placed := placed or now) > pull_sec:
                raise InfrastructureError(
                    Fault.ENGINE, f"the pod did not start on its node in {pull_sec:g} s (environment.build_timeout_sec)"
                )
            report(f"waiting for a node: {obstacle}" if obstacle else "starting the pod")
            time.sleep(min(0.1 + (now - (placed or began)) / 20, 3))
        threading.Thread(target=self._watch, daemon=True).start()

    def exec(self, argv: Sequence[str]) -> Stream:
        return self._connect("exec", CONTAINER, command=list(argv), stdout=True, stderr=True)

    def attach(self) -> Stream:
        """The input of process 1."""
        stream = self._connect("attach", CONTAINER)
        # Answers to pings would otherwise pile up.
        threading.Thread(target=list, args=(stream.read(),), daemon=True).start()
        return stream

    def attach_proxy(self) -> Stream:
        """That container ends when this connection closes, too."""
        return self._connect("attach", PROXY, stdout=True, stderr=True)

    def diagnose(self, *, patient: bool = False) -> InfrastructureError | None:
        """What has become of the pod. If `patient`, the node gets a while to report it."""
        deadline = time.monotonic() + (_STATUS_LAG_SEC if patient else 0)
        with suppress(InfrastructureError):
            while not self.fault:
                self.fault = fault_of(self.cluster.read_pod(self.name))
                if self.fault or time.monotonic() > deadline:
                    break
                time.sleep(0.25)
        return self.fault

    def remove(self) -> None:
        self._removed.set()
        self._disconnect()
        self.cluster.delete_pod(self.name)

    def _connect(self, action: str, container: str, **options: object) -> Stream:
        if self.fault:
            raise self.fault
        stream = Stream(self.cluster.connect(action, self.name, container=container, **options))
        self._streams.append(stream)
        return stream

    def _watch(self) -> None:
        """Connections to a lost node stay open and silent, which would pass for an agent that ran out of time."""
        while not self._removed.wait(_WATCH_INTERVAL_SEC):
            if self.diagnose():
                self._disconnect()
                return
            for stream in list(self._streams):
                stream.keep_alive()

    def _disconnect(self) -> None:
        for stream in list(self._streams):
            stream.close()


def is_running(pod: Json) -> bool:
    # The cluster may add containers of its own.
    ours = {container["name"] for container in pod["spec"]["containers"]} & {CONTAINER, PROXY}
    return all("running" in _state(pod, name) for name in ours)


def unscheduled_because(pod: Json) -> str | None:
    if pod["spec"].get("nodeName"):
        return None
    return str(_condition(pod, "PodScheduled").get("message") or "the scheduler has not placed it")


def fault_of(pod: Json | None) -> InfrastructureError | None:
    """Why the pod is of no more use, or never will be."""
    if pod is None:
        return InfrastructureError(Fault.ENGINE, "the pod was deleted or evicted")
    status, state, proxy = pod.get("status", {}), _state(pod, CONTAINER), _state(pod, PROXY)
    ended, waiting = state.get("terminated", {}), state.get("waiting") or proxy.get("waiting", {})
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
    if (stuck := ended or waiting).get("reason") in _CANNOT_START:
        return InfrastructureError(Fault.SETUP, f"the pod cannot start: {_said(stuck)}")
    if ended or status.get("phase") in {"Failed", "Succeeded"}:
        return InfrastructureError(Fault.ENGINE, f"the pod ended: {_said(status) or _said(ended)}")
    if stopped := proxy.get("terminated"):
        kind = Fault.SETUP if stopped.get("reason") in _CANNOT_START else Fault.ENGINE
        return InfrastructureError(kind, f"the pod's proxy ended: {_said(stopped)}")
    # Only the control plane, which has stopped hearing from the node, calls a pod of ready containers unready.
    is_ready = {kind: _condition(pod, kind).get("status") for kind in ("ContainersReady", "Ready")}
    is_disowned = is_ready == {"ContainersReady": "True", "Ready": "False"} and not pod["spec"].get("readinessGates")
    if is_disowned or status.get("phase") == "Unknown":
        return InfrastructureError(Fault.ENGINE, f"the pod's node {pod['spec'].get('nodeName')} was lost")
    return None


def _state(pod: Json, name: str) -> Json:
    containers = pod.get("status", {}).get("containerStatuses", [])
    return next((container.get("state", {}) for container in containers if container["name"] == name), {})


def _condition(pod: Json, kind: str) -> Json:
    return next((entry for entry in pod.get("status", {}).get("conditions", []) if entry["type"] == kind), {})


def _said(entry: Json) -> str:
    return ": ".join(filter(None, (entry.get("reason"), entry.get("message"))))
