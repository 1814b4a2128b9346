"""The workers that a search runs on."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from planforge.tuning.settings import TuneSettings
from planforge.tuning.target import Host
from planforge.tuning.trials.executors import Executor, Pool, Single
from planforge.tuning.trials.runner import Runner
from planforge.workers import ray_workers
from planforge.workers.client import Worker


@contextlib.contextmanager
def own_workers(host: Host, settings: TuneSettings) -> Iterator[dict[int, Worker]]:
    """By device. They start early, as TensorRT's builder takes ten seconds to load."""
    with contextlib.ExitStack() as stack:
        devices = host.devices if settings.executor == "local" else ()
        workers = {d: stack.enter_context(host.worker(settings.deadline_seconds)) for d in devices}
        if settings.search != "refit":  # which needs no builder
            for device, worker in workers.items():
                worker.warm_up(device)
        yield workers


@contextlib.contextmanager
def assemble(
    host: Host,
    own: Mapping[int, Worker],
    settings: TuneSettings,
    runner_for: Callable[[Worker], Runner],
    note: Callable[[str], None],
) -> Iterator[Executor]:
    def on(worker: Worker, device: int) -> Runner:
        runner = runner_for(worker)
        template = replace(runner.engines.template, device=device)
        worker.on_first_wait = lambda: note(f"taking turns with another run on GPU {device}")
        return replace(runner, engines=replace(runner.engines, template=template))

    platform, deadline = host.info.platform, settings.deadline_seconds
    executor: Single | Pool
    with contextlib.ExitStack() as stack:
        if settings.executor == "ray":
            nodes = stack.enter_context(ray_workers.cluster(platform, host.python, deadline))
            # Ray shows each worker its own GPU alone.
            executor = Pool([on(worker, 0) for worker in nodes], note)
        else:
            runners = [on(worker, device) for device, worker in own.items()]
            for worker in own.values():
                stack.callback(worker.resume)  # its process may end with a pool's thread
            # Writing a graph would slow an engine that is being timed on the same CPU.
            prepares = bool(platform.compute_capability or host.command)
            executor = Pool(runners, note) if runners[1:] else Single(runners[0], prepares)
        with contextlib.closing(executor):
            yield executor
