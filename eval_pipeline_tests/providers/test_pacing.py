"""The clock here is simulated, so these seconds are arithmetic and not timings."""

from statistics import mean

import pytest

from eval_pipeline_tests.providers.simulated_clock import SimulatedServer, simulate_duration_s

LIMITS = [(1000, 1, 400), (110, 1, 100), (600, 2, 400), (3000, 1, 1000), (300, 60, 400)]


@pytest.mark.parametrize(("per_minute", "burst_s", "calls"), LIMITS)
@pytest.mark.parametrize(
    ("headers", "max_refused_share"), [("true", 0.02), ("minute", 0.04), ("none", 0.1)]
)
def test_a_run_keeps_to_the_limit(per_minute, burst_s, calls, headers, max_refused_share):
    server = SimulatedServer(per_minute, burst_s, headers)
    assert simulate_duration_s(server, calls) < 1.3 * server.compute_min_duration_s(calls)
    assert server.refused < max_refused_share * server.requests


@pytest.mark.parametrize("runs", [2, 4])
@pytest.mark.parametrize("headers", ["true", "none"])
def test_runs_share_a_key(headers, runs):
    # Which run is starved, and by how much, varies with the seed.
    servers = [SimulatedServer(1000, 1, headers, seed=seed) for seed in range(10)]
    ratios = [
        simulate_duration_s(each, 400, runs=runs) / each.compute_min_duration_s(400 * runs)
        for each in servers
    ]
    assert mean(ratios) < 1.3
    assert all(each.refused < 0.1 * each.requests for each in servers)


def test_a_starved_run_speeds_up_once_the_headers_show_capacity():
    for seed in range(15):
        server = SimulatedServer(1400, 2, seed=seed)
        assert simulate_duration_s(
            server, 400, runs=2, start_interval_s=4
        ) < 1.2 * server.compute_min_duration_s(800)
        assert server.refused < 0.1 * server.requests


@pytest.mark.parametrize("headers", ["true", "none"])
def test_a_share_of_the_limit_is_left_to_production(headers):
    server = SimulatedServer(1000, 1, headers)
    assert (
        1.8 < simulate_duration_s(server, 400, share=0.5) / server.compute_min_duration_s(400) < 2.3
    )


def test_a_small_local_server_is_kept_busy_without_a_long_queue():
    server = SimulatedServer(headers="none", slots=1, latency_s=0.3)
    assert simulate_duration_s(server, 200) < 200 * 0.3 * 1.15
    assert max(server.latencies) < 12


def test_random_429s_cause_a_bounded_slowdown():
    assert simulate_duration_s(SimulatedServer(headers="none", random_refusals=0.1), 400) < 90


@pytest.mark.parametrize("transient_refusals", [(40,), (40, 41, 42)])
@pytest.mark.parametrize("refusals_have_headers", [False, True])
def test_burst_capacity_recovers_after_a_transient_429(transient_refusals, refusals_have_headers):
    # The 500 calls fit in one burst. At the per-second rate they would take 50 seconds.
    server = SimulatedServer(
        600, transient_refusals=transient_refusals, refusals_have_headers=refusals_have_headers
    )
    assert simulate_duration_s(server, 500) < 18
    assert server.refused == len(transient_refusals)


@pytest.mark.parametrize(("per_minute", "burst_s", "calls"), LIMITS)
def test_a_per_second_limit_is_learned_from_429s_without_headers(per_minute, burst_s, calls):
    server = SimulatedServer(per_minute, burst_s, "minute", refusals_have_headers=False)
    assert simulate_duration_s(server, calls) < 1.3 * server.compute_min_duration_s(calls)
    assert server.refused < 0.1 * server.requests
