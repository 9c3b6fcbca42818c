import pytest

from tests.kubernetes.cluster import STATE, ClusterBench, pods

# `make test-kubernetes` runs these.
collect_ignore_glob = [] if STATE else ["test_cluster_*.py"]


@pytest.fixture(scope="package")
def kubeconfig(clean_environment):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", f"{STATE}/kubeconfig")
        yield


@pytest.fixture
def cluster_bench(tmp_path, kubeconfig):
    yield ClusterBench(tmp_path / "bench")
    assert pods() == []
