import pytest

from tests.gateway.rig import gateway_to
from tests.rig.bench import own_run


@pytest.fixture
def run():
    with own_run() as state:
        yield state


@pytest.fixture
def gateway(model, run):
    with gateway_to(model.url, run) as opened:
        yield opened
