"""The workers that a search runs on."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from planforge.tuning.settings import TuneSettings
from planforge.tuning.target import Host
from planforge.tuning.trials.executors import Executor, Pool, Single
from planforge.tuning.trials.runner import Runner
from planforge.workers import ray_workers
from planforge.workers.client import Worker


@contextlib.contextmanager
def assemble(
    host: Host,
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
            runners = [on(stack.enter_context(host.worker(deadline)), d) for d in host.devices]
            # Writing a graph would slow an engine that is being timed on the same CPU.
            prepares = bool(platform.compute_capability or host.command)
            executor = Pool(runners, note) if runners[1:] else Single(runners[0], prepares)
        with contextlib.closing(executor):
            yield executor
