"""One loaded engine, called from several threads at once."""

import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from planforge.backends.protocol import Session
from planforge.io.frames import Array, Arrays

Call = Callable[[], object]
T = TypeVar("T")


@dataclass(frozen=True)
class Traffic:
    """Whole passes over some feeds."""

    seconds: float
    call_ms: list[float]


def in_host_arrays(session: Session, feed: Arrays) -> Arrays:
    """`feed` as a caller would have written it into the loader's `host_arrays`."""
    arrays = {}
    for spec in session.spec.as_built().signature.inputs:
        if spec.name in feed:
            arrays[spec.name] = session.host_array(feed[spec.name].shape, spec.dtype)
            arrays[spec.name][...] = spec.convert(feed[spec.name])
    return arrays


def timed_call(session: Session, feed: Arrays, from_host: bool) -> Call:
    """It has run once, so no timing sees a first call."""
    call = functools.partial(session.run, feed) if from_host else session.stage(feed)
    call()
    return call


@dataclass
class _Caller:
    session: Session
    # Always the same thread, as a CUDA context is current in the thread that staged the calls.
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    calls: dict[int, list[Call]] = field(default_factory=dict)


class Callers:
    """Each has a stream of its own, and makes its next call as soon as the last has returned."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._callers: list[_Caller] = []
        self._feeds: dict[int, tuple[list[Arrays], bool]] = {}

    def keep(self, batch: int, feeds: list[Arrays], from_host: bool) -> None:
        self._feeds[batch] = feeds, from_host

    def measure(
        self, batch: int, streams: int, warmup_s: float, seconds: float, least_calls: int
    ) -> Traffic:
        (feeds, from_host), callers = self._feeds[batch], self._first(streams)
        for caller in (one for one in callers if batch not in one.calls):
            stage = functools.partial(timed_call, caller.session, from_host=from_host)
            caller.calls[batch] = list(caller.thread.map(stage, feeds))
        if warmup_s:
            self._drive(callers, batch, _Turns(1, warmup_s, 0))
        return self._drive(callers, batch, _Turns(len(feeds), seconds, least_calls))

    def _drive(self, callers: Sequence[_Caller], batch: int, turns: "_Turns") -> Traffic:
        clock = time.perf_counter

        def work(caller: _Caller) -> list[float]:
            calls, times = caller.calls[batch], []
            while (turn := turns.take()) is not None:
                start = clock()
                calls[turn % len(calls)]()
                times.append((clock() - start) * 1000)
            return times

        start = clock()
        times = _together(callers, work)
        return Traffic(clock() - start, list(itertools.chain(*times)))

    def least_alike(
        self, feeds: Sequence[Arrays], alone: Sequence[Arrays], streams: int, calls: int
    ) -> list[Arrays]:
        """For each feed, the outputs of overlapping calls that were furthest from `alone`."""
        callers = self._first(streams)
        for caller in callers:  # a first call may hold the others up
            for feed in feeds:
                caller.thread.submit(caller.session.run, feed).result()
        turns, lock = _Turns(len(feeds), 0, calls), threading.Lock()
        worst = [(-1.0, outputs) for outputs in alone]

        def work(caller: _Caller) -> None:
            while (turn := turns.take()) is not None:
                index = turn % len(feeds)
                outputs = caller.session.run(feeds[index])
                distance = sum(_distance(outputs[n], a) for n, a in alone[index].items())
                with lock:
                    if distance > worst[index][0]:
                        worst[index] = distance, {n: a.copy() for n, a in outputs.items()}

        _together(callers, work)
        return [outputs for _, outputs in worst]

    def _first(self, count: int) -> list[_Caller]:
        while len(self._callers) < count:
            self._callers.append(_Caller(self._session.another()))
        return self._callers[:count]

    def close(self) -> None:
        for caller in self._callers:
            caller.thread.shutdown()
        self._callers.clear()


class _Turns:
    """Numbers the calls of all threads, and ends them after a whole pass."""

    def __init__(self, feeds: int, seconds: float, least: int) -> None:
        self._feeds, self._least, self._taken = feeds, least, 0
        self._end, self._lock = time.perf_counter() + seconds, threading.Lock()

    def take(self) -> int | None:
        with self._lock:
            may_end = self._taken >= self._least and not self._taken % self._feeds
            if may_end and time.perf_counter() >= self._end:
                return None
            self._taken += 1
            return self._taken - 1


def _together(callers: Iterable[_Caller], work: Callable[[_Caller], T]) -> list[T]:
    futures = [caller.thread.submit(work, caller) for caller in callers]
    wait(futures)  # before an error is raised, so that no thread is left in the engine
    return [future.result() for future in futures]


def _distance(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return math.inf
    differs = actual != expected
    if not differs.any():
        return 0.0
    gap = np.abs(actual[differs].astype(np.float64) - expected[differs]).max()
    size = np.abs(np.nan_to_num(expected.astype(np.float64), posinf=0, neginf=0)).mean()
    return float(np.nan_to_num(gap, nan=math.inf)) / (float(size) or 1.0)
