from typing import get_args

from sealgate.simulate import FAULTS
from sealgate_server.config.faults import SimulatedFault


def test_the_command_line_offers_exactly_the_simulators_faults():
    assert get_args(SimulatedFault) == FAULTS
