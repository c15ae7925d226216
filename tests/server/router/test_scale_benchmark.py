"""`make bench-scale` has workers of its own, which must keep up with the protocol."""

from benchmarks.scale.caches import caching_fleet, num_indexed_tokens
from benchmarks.scale.router import running_fleet
from benchmarks.scale.simulated_fleet import Fleet, Request, Times


def test_a_real_router_carries_the_simulated_workers_tokens():
    with running_fleet(num_workers=2, num_streams=5) as fleet:
        assert fleet.carry(rate=None, seconds=0.2).tokens_per_s > 0


def test_a_real_router_indexes_the_simulated_workers_caches_as_requests_come_and_go():
    with caching_fleet(num_workers=2, num_streams=5, num_cached_tokens=32_000) as fleet:
        while 'outcome="ok",role="router",worker="router"} 0.0' in fleet.metrics():
            fleet.carry(rate=None, seconds=0.2)
        assert num_indexed_tokens(fleet) == 32_000


def test_the_simulated_fleet_answers_in_full_whether_split_or_colocated():
    times = Times(step=0.01, decode_row=0.001, prompt_row=0.001, transfer=1e-5, switch=0.1)
    requests = [Request(arrival=1 + n / 10, prompt_tokens=300, answer_tokens=5) for n in range(4)]
    for roles in ["prefill", "decode"], ["decode", "decode"]:
        assert [len(tokens) for tokens in Fleet(roles, times, auto_roles=False).serve(requests)] == [5] * 4
