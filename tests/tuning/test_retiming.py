"""What it costs to time the finalists side by side, and that they do not disturb each other."""

import types

import pytest

from planforge.runtime.manifest import Serving
from planforge.search.comparison import ROUNDS
from planforge.tuning.clock import Clock, OutOfTime
from planforge.tuning.retiming import RoundPlan
from planforge.tuning.trials.settings import TimingSettings
from planforge.tuning.trials.workloads import Workload
from planforge.workers import spinning_threads


def workload(feeds, metric="median", is_mix=False):
    return Workload([{}] * feeds, [1.0] * feeds, metric, is_mix)


@pytest.mark.parametrize(
    ("feeds", "slowest_ms", "in_a_round"),
    [(7, 1, 7), (48, 1, 4), (7, 50, 2), (7, 1300, 1), (2, 1300, 1), (48, 1300, 3)],
)
def test_slow_engines_get_fewer_feeds_a_round_but_all_in_the_end(feeds, slowest_ms, in_a_round):
    plan = RoundPlan(workload(feeds), TimingSettings(), slowest_ms)
    rounds = [plan.feeds(turn) for turn in range(plan.rounds)]
    assert {len(one) for one in rounds} == {in_a_round}
    assert set().union(*rounds) == set(range(feeds))


@pytest.mark.parametrize("whole", [workload(7, "p95"), workload(7, is_mix=True)])
def test_a_tail_or_a_mix_needs_every_feed_in_every_round(whole):
    assert RoundPlan(whole, TimingSettings(), 1300).feeds(3) == list(range(7))


@pytest.mark.parametrize(("metric", "calls"), [("median", 7 + 8), ("p95", 7 + 7 * 8)])
def test_the_budget_keeps_back_what_slow_finalists_will_take(metric, calls):
    clock = Clock(1000, TimingSettings(), is_binding=True)
    trial = types.SimpleNamespace(
        seconds=0, build_seconds=0, latency_ms=2000, serving=None, status="passed"
    )
    clock.count(trial, False, workload(7, metric))
    assert clock.left == pytest.approx(1000 - 2 * (2 * calls), abs=5)  # this route, and one more


@pytest.mark.parametrize(
    ("work", "spinning", "waited"), [(0, 0, 0), (1, 0.05, 0.08), (1, 1e9, 0.5)]
)
def test_a_timing_ends_once_its_threads_sleep(monkeypatch, work, spinning, waited):
    now = types.SimpleNamespace(work=0.0, slept=0.0)
    simulated = types.SimpleNamespace(
        process_time=lambda: now.work + min(now.slept, spinning),
        thread_time=lambda: 0,
        sleep=lambda seconds: setattr(now, "slept", now.slept + seconds),
    )
    monkeypatch.setattr(spinning_threads, "time", simulated)
    with spinning_threads.waited_out():
        now.work = work
    assert now.slept == pytest.approx(waited)


def test_a_round_of_a_tiny_engine_ends_after_enough_calls():
    plan = RoundPlan(workload(2), TimingSettings(), 1)
    assert plan.seconds(1) == (0.2 / 16, 0.5 / 16)
    assert plan.seconds(0.01) == pytest.approx((0.002, 0.002))


@pytest.mark.parametrize(
    ("metric", "latency_ms", "is_alone", "rounds"),
    [("p95", 1, True, ROUNDS), ("p95", 100, False, 8), ("p95", 100, True, 2)],
)
def test_long_rounds_of_every_feed_are_few(metric, latency_ms, is_alone, rounds):
    assert RoundPlan(workload(30, metric), TimingSettings(), latency_ms, is_alone).rounds == rounds


@pytest.mark.parametrize(
    ("feeds", "latency_ms", "rounds"), [(2, 200, ROUNDS), (2, 1100, 8), (48, 1100, 16)]
)
def test_rounds_of_long_calls_are_few(feeds, latency_ms, rounds):
    assert RoundPlan(workload(feeds), TimingSettings(), latency_ms).rounds == rounds


def test_a_spent_budget_knows_what_would_have_been_enough():
    clock = Clock(10, TimingSettings(), is_binding=True)
    with pytest.raises(OutOfTime):
        clock.check(100)
    assert clock.wanted == pytest.approx(100, abs=5)


def test_the_budget_keeps_back_two_loads_for_each_finalist():
    trial = types.SimpleNamespace(
        seconds=0, build_seconds=0, latency_ms=1, serving=None, status="passed"
    )
    quick, slow = (Clock(100, TimingSettings(), is_binding=True) for _ in range(2))
    quick.count(trial, False, workload(7))
    slow.count(trial, False, workload(7), loading=15)
    assert quick.left - slow.left == pytest.approx(60, abs=5)  # this route, and one more
    assert int(slow.further_finalists) == 1


@pytest.mark.parametrize(("p99_limit", "rounds"), [(None, 8), (150, 20)])
def test_the_budget_keeps_back_whole_passes_for_a_slow_serving_point(p99_limit, rounds):
    point = Serving(32, 1, 160, 200, "device", p99_limit, ())
    trial = types.SimpleNamespace(
        seconds=0, build_seconds=0, latency_ms=1, serving=point, status="passed"
    )
    clock = Clock(100, TimingSettings(), is_binding=True)
    clock.count(trial, False, workload(7))
    # Two finalists. A round is a pass over eight batches and a call before and after it.
    assert clock.until_the_end - clock.left == pytest.approx(2 * rounds * 10 * 0.2, abs=1)
