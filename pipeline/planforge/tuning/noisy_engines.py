"""The engines that ship for a model with random ops. The search ran on ones with equal noise."""

from collections.abc import Sequence
from dataclasses import replace

from planforge import progress
from planforge.errors import PlanforgeError
from planforge.routes.route import Route
from planforge.tuning.trials.runner import Runner
from planforge.variants.writer import VariantWriter
from planforge.workers.client import ENGINE_FAULTS


def build(runner: Runner, routes: Sequence[Route]) -> Runner:
    """Returns a runner whose engines are these routes with real noise."""
    engines, writer = runner.engines, runner.engines.write_variant
    assert isinstance(writer, VariantWriter)
    noisy = replace(
        engines, folder=engines.folder / "noisy", write_variant=replace(writer, with_noise=True)
    )
    noisy.keep_only(routes, routes)
    for route in progress.track(routes, "building the finalists with their noise", len(routes)):
        try:
            with runner.worker.alone_on(engines.template.device):
                noisy.build(route, runner.worker)
        except ENGINE_FAULTS as error:
            raise PlanforgeError(
                f"`{route!r}` builds with equal noise, but not with its random ops: {error}\n"
                "Fix: export the model with its noise as an input."
            ) from None
    return replace(runner, engines=noisy)
