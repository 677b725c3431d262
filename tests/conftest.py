import pytest
from hypothesis import settings

from tests.support.ports import reservations
from tests.support.trust import without_the_systems_bundle

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")

# These share the fixture `real_demo`.
_REAL_DEMO = "tests/end_to_end/test_real_"
# Started first, so that no worker is left alone with one of them at the end. The two that need SGLang are
# apart, so that only one worker waits while it is installed.
_LONGEST = (
    _REAL_DEMO,
    "tests/deploy/test_image",
    "tests/end_to_end/",
    "tests/fleet/",
    "tests/guides/",
    "tests/engine/test_real_",
)


@pytest.fixture(scope="session", autouse=True)
def _few_authorities(tmp_path_factory):
    with without_the_systems_bundle(tmp_path_factory.mktemp("trust")):
        yield


@pytest.fixture(scope="module", autouse=True)
def _ports_given_back():
    with reservations:
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share processes and may rely on their order, so each file stays on one worker."""
    for item in items:
        file = item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(_REAL_DEMO if file.startswith(_REAL_DEMO) else file))
    items.sort(key=lambda item: [not item.nodeid.startswith(prefix) for prefix in _LONGEST])
