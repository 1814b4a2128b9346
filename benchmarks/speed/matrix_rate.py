"""How much of a GPU's arithmetic an engine uses."""

import statistics
from collections.abc import Sequence

import torch
from torch.utils.benchmark import Timer
from torch.utils.flop_counter import FlopCounterMode

from planforge.io.frames import Arrays

_SIZE = 8192


def measured_rate() -> float:
    """Operations a second, in a large FP16 matrix product."""
    matrix = torch.randn(_SIZE, _SIZE, dtype=torch.float16, device="cuda")
    seconds = Timer("matrix @ matrix", globals={"matrix": matrix}).timeit(50).median
    return 2 * _SIZE**3 / seconds


def operations(module: torch.nn.Module, feeds: Sequence[Arrays]) -> float:
    """In the products and convolutions of a mean call. `module` must have eager attention."""
    counts, module = [], module.cuda()
    for feed in feeds:
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            module(**{name: torch.tensor(array).cuda() for name, array in feed.items()})
        counts.append(counter.get_total_flops())
    return statistics.fmean(counts)
