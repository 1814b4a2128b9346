"""What an application sees of a release: a call's time, samples a second, and memory.

python benchmarks/loader.py DIR, with the Python that has the release's runtime.
The inputs are the release's stored sample, repeated to the first profile's `opt` shapes.
"""

import argparse
import itertools
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "pipeline"))

import planforge
from planforge.backends.packed_session import PackedSession
from planforge.backends.protocol import Session
from planforge.io.frames import Arrays
from planforge.runtime import recorded_sample
from planforge.runtime.verify import verify

Call = Callable[[], object]


def gpu_of(engine: planforge.Engine) -> Session | None:
    session = engine._session
    if isinstance(session, PackedSession):
        session = session._engine
    return session if hasattr(session, "stream") else None


def pinned_copy(engine: planforge.Engine, feed: Arrays) -> Arrays:
    pinned = engine.host_arrays({name: array.shape for name, array in feed.items()})
    for name, array in feed.items():
        pinned[name][...] = array
    return pinned


def upload(feed: Arrays) -> Call:
    """The driver's own copy of each input, and nothing else."""
    from planforge.backends.cuda import cuda_api

    stream, buffers = cuda_api.Stream(), cuda_api.Buffers()
    pairs = [(array, buffers.get(name, array.shape, array.dtype)) for name, array in feed.items()]

    def call() -> None:
        for array, target in pairs:
            stream.copy(array, target)
        stream.wait()

    return call


def median_ms(call: Call, seconds: float) -> float:
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times)


def latency(engine: planforge.Engine, feed: Arrays, seconds: float) -> None:
    pinned, on_gpu = pinned_copy(engine, feed), gpu_of(engine)
    calls = {
        "device time": engine._session.stage(feed),
        "run from pinned arrays": lambda: engine.run(pinned),
        "run from ordinary arrays": lambda: engine.run(feed),
    }
    if on_gpu:
        calls["run from pinned arrays, on_device"] = lambda: engine.run(pinned, on_device=True)
        calls |= {"plain upload": upload(feed), "pinned upload": upload(pinned)}
        # Uploads in a tight loop may find their source in the CPU's cache, where a call's do not.
        first, second = calls["plain upload"], calls["device time"]
        calls["plain upload, then a call on the device"] = lambda: (first(), second())
    for call in calls.values():
        call()
    rounds = {name: [] for name in calls}
    for _ in range(10):
        for name in random.sample(list(calls), len(calls)):
            rounds[name].append(median_ms(calls[name], seconds / 10 / len(calls)))
    ms = {name: statistics.median(times) for name, times in rounds.items()}
    for name, times in rounds.items():
        print(f"{name}: {ms[name]:.3f} ms ({min(times):.3f} to {max(times):.3f})")
    print(f"pinned / device time: {ms['run from pinned arrays'] / ms['device time']:.3f}")
    if on_gpu:
        ratio = ms["run from ordinary arrays"] / (ms["device time"] + ms["plain upload"])
        print(f"ordinary / (device time + plain upload): {ratio:.3f}")


def throughput(engine: planforge.Engine, feeds: list[Arrays], seconds: float) -> str:
    """A thread for each feed makes one call after another. The feeds have the same values."""
    alone, last = engine.run(feeds[0]), []

    def caller(feed: Arrays, end: float) -> list[float]:
        marks = [time.perf_counter()]
        while len(marks) < 3 or marks[-1] < end:
            outputs = engine.run(feed)
            marks.append(time.perf_counter())
        last.append(outputs)
        return np.diff(marks).tolist()

    with ThreadPoolExecutor(len(feeds)) as pool:
        for length in (0, seconds / 5, seconds):  # the first two warm every stream up
            start = time.perf_counter()
            times = np.concatenate([*pool.map(caller, feeds, itertools.repeat(start + length))])
        rate = len(times) * len(next(iter(feeds[0].values()))) / (time.perf_counter() - start)
    gaps = [np.abs(a.astype(float) - alone[n]).max(initial=0) for o in last for n, a in o.items()]
    p99 = np.percentile(times, 99) * 1000
    return f"{rate:,.0f} samples/s, p99 {p99:.2f} ms, off a lone call by {np.max(gaps):.2g}"


def resident_bytes() -> int:
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) * 1024


def memory(engine: planforge.Engine, feed: Arrays, calls: int, threads: int) -> None:
    """On a GPU, every other call leaves its outputs there. The GPU's figure counts all users."""
    gpu = gpu_of(engine)

    def used_after(count: int) -> np.ndarray:
        def caller(first: int) -> None:
            for call in range(first, count, threads):
                engine.run(feed, on_device=bool(gpu and call // threads % 2))

        list(pool.map(caller, range(threads)))
        return np.array([resident_bytes(), -gpu.device.free_memory if gpu else 0]) / 2**20

    with ThreadPoolExecutor(threads) as pool:
        before = used_after(min(calls, 400))
        host, device = used_after(calls) - before
    print(f"growth over {calls:,} calls: host {host:+.1f} MiB, GPU {device:+.1f} MiB")


def measure(
    load: Callable[[int], planforge.Engine], feed: Arrays, seconds: float, threads: int, calls: int
) -> None:
    for streams in (1, 2):
        with load(streams) as engine:
            if streams == 1:
                latency(engine, feed, 3 * seconds)
            pinned = [pinned_copy(engine, feed) for _ in range(threads)]
            for kind, feeds in {"pinned": pinned, "ordinary": [feed] * threads}.items():
                figures = throughput(engine, feeds, seconds)
                print(f"streams={streams}, {threads} threads, {kind} arrays: {figures}", flush=True)
            if streams == 2:
                memory(engine, pinned[0], calls, threads)


def typical_feed(release: Path, batch: int | None) -> Arrays:
    profile, feed = verify(release).profiles[0], {}
    for name, array in recorded_sample.read(release)[0].items():
        shape = profile.shapes[name].opt
        if batch and profile.shapes[name].min[:1] != profile.shapes[name].max[:1]:
            shape = (batch, *shape[1:])
        feed[name] = array[
            np.ix_(*(np.arange(n) % had for n, had in zip(shape, array.shape, strict=True)))
        ]
    if not feed:
        sys.exit(f"{release} holds no sample to run.")
    return {name: np.array(array, order="C") for name, array in feed.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path)
    parser.add_argument("--batch", type=int, help="instead of the profile's")
    parser.add_argument("--seconds", type=float, default=1, help="for each throughput figure")
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--calls", type=int, default=100_000, help="over which memory is watched")
    given = parser.parse_args()
    feed = typical_feed(given.release, given.batch)
    print(", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in feed.items()))

    def load(streams: int) -> planforge.Engine:
        return planforge.load(given.release, streams=streams)

    measure(load, feed, given.seconds, given.threads, given.calls)


if __name__ == "__main__":
    main()
