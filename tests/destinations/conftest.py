import pytest

from mobility.destinations.settings import PRESETS
from mobility.simulation.stays import simulate_stays
from tests.destinations.factories import QUICK_SETTINGS, SMALL_PAPER_SETTINGS, train_model


@pytest.fixture(scope="session")
def training_stays():
    return simulate_stays(1200, 150, seed=0)


@pytest.fixture(scope="session")
def test_stays():
    return simulate_stays(300, 150, seed=1)


@pytest.fixture(scope="session")
def default_model(training_stays):
    return train_model(training_stays, PRESETS["default"].replace_values(QUICK_SETTINGS))


@pytest.fixture(scope="session")
def paper_model(training_stays):
    return train_model(training_stays, PRESETS["paper"].replace_values(SMALL_PAPER_SETTINGS))


@pytest.fixture(params=["default_model", "paper_model"])
def model(request):
    return request.getfixturevalue(request.param)
