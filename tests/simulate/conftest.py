import pytest

from sealgate.simulate import Simulation


@pytest.fixture(scope="module")
def simulation(tmp_path_factory):
    return Simulation.create(tmp_path_factory.mktemp("simulation"))
