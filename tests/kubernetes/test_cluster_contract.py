import socket
from contextlib import closing

import pytest

from pytest_nasde.errors import InfrastructureError
from pytest_nasde.sandboxes.kubernetes.factory import Kubernetes
from pytest_nasde.testing import STARTING_FILES, SandboxContract, starter
from tests.kubernetes.cluster import NODE_ADDRESS, ClusterBench, pods
from tests.rig.bench import write
from tests.rig.parts import BARE_IMAGE, IMAGE
from tests.sandboxes.host_ways import HasOwnLoopback, named_server, said


class FromItsOwnProject:
    def start(self, request):
        return Kubernetes(request.task.project, request.run).start(request)


class TestKubernetes(SandboxContract):
    image = IMAGE

    @pytest.fixture(scope="class")
    @classmethod
    def start(cls, tmp_path_factory, kubeconfig):
        bench = ClusterBench(tmp_path_factory.mktemp("bench"))
        bench.configure(cls.image)
        write(bench.root / "start", STARTING_FILES)
        with starter(FromItsOwnProject(), bench.task(nasde={"source": {"path": "../../start"}})) as start:
            yield start

    def test_closing_removes_the_pod(self, start):
        with closing(start()) as sandbox:
            assert sandbox.pod.name in [pod["metadata"]["name"] for pod in pods()]
        assert sandbox.pod.name not in [pod["metadata"]["name"] for pod in pods()]

    def test_a_cut_connection_is_a_retried_error_and_no_exit_code(self, start):
        with closing(start()) as sandbox, pytest.raises(InfrastructureError, match="was cut") as raised:

            def cut(data):
                socket.socket.shutdown(sandbox.pod._streams[-1]._socket._connection, socket.SHUT_RDWR)

            sandbox.exec("echo go; sleep 300", user="nobody", stdout=cut, timeout=60)
        assert raised.value.retryable

    def test_runs_commands_as_another_account(self, sandbox):
        assert sandbox.exec("id -u; id -G", user="nobody").stdout == b"65534\n65534\n"
        assert sandbox.exec("touch /etc/mine", user="nobody").exit_code == 1
        with pytest.raises(InfrastructureError, match="no account 'ghost'"):
            sandbox.exec("true", user="ghost")


class TestKubernetesOnBusybox(TestKubernetes):
    image = BARE_IMAGE


class TestWayToHost(HasOwnLoopback):
    @pytest.fixture
    def outside_address(self):
        return NODE_ADDRESS

    @pytest.fixture
    def start(self, cluster_bench):
        with starter(FromItsOwnProject(), cluster_bench.task()) as start:
            yield start

    def test_an_image_needs_no_python_and_a_cut_tunnel_is_a_retried_error(self, cluster_bench):
        cluster_bench.configure(BARE_IMAGE)
        task = cluster_bench.task(environment={"memory_mb": 32})
        with starter(FromItsOwnProject(), task) as start, named_server("host") as port, closing(start()) as sandbox:
            fetch = f"wget -qO- {sandbox.reach(f'http://localhost:{port}')}"
            assert said(sandbox, fetch) == "host"
            socket.socket.shutdown(sandbox._tunnel._socket._connection, socket.SHUT_RDWR)
            with pytest.raises(InfrastructureError, match="proxy") as raised:
                sandbox.exec(fetch, timeout=5)
        assert raised.value.retryable
