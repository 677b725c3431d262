import pytest

from tests.support.baseline_server import samples
from tests.support.bench_results import exact_result, saved
from tests.support.loaded_engine import loaded_engine
from tests.support.site import Site, editing


def test_streams_are_timed_by_phase_and_failed_requests_leave_no_load_behind(tmp_path):
    with loaded_engine(context_length=200) as engine:
        site = Site(tmp_path, engine={"url": engine.url})
        # It covers only a request that is alone.
        result = exact_result(
            lengths=(1, 100), concurrency=(1,), model="tiny", model_digest=site.digest, sealgate_version=None
        )
        with editing(site.layout.server_config) as config:
            config["overhead"] = {"baseline": str(saved(tmp_path / "off.json", result))}

        def complete(words, **fields):
            body = {"model": "tiny", "prompt": "a " * words, "max_tokens": 5, "stream": True} | fields
            return site.call("POST", "/v1/completions", json=body).status_code

        with site.broker(), site.server():
            site.wait_until(lambda state: state.ready)
            assert (complete(10, max_tokens="many"), complete(500)) == (400, 400)
            assert samples(site, "overhead_ratio") == {}
            assert (complete(41), complete(41), complete(10, n=2)) == (200, 200, 200)
            outcomes = samples(site, "overhead_requests_total")
            expected, observed = (
                samples(site, f"overhead_{each}_seconds_total") for each in ("expected", "observed")
            )
    assert outcomes == {("covered",): 2, ("out-of-range",): 0, ("not-comparable",): 1}
    assert expected == pytest.approx(
        {
            ("simulated", "ttft"): engine.ttft(41, 1) + engine.ttft(1, 1),  # the second came from the cache
            ("simulated", "decode"): 2 * 4 * engine.token_time(41, 1),
        }
    )
    assert observed.keys() == expected.keys()
    assert sum(observed.values()) > 0.9 * sum(expected.values())
