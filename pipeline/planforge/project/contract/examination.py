"""Every case on one backend. None can spoil another."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from planforge.backends.protocol import BackendInfo
from planforge.project.contract.bench import Bench, Lacking
from planforge.project.contract.cases import CASES
from planforge.workers.client import Worker

_DEADLINE_SECONDS = 180


@dataclass(frozen=True)
class Outcome:
    case: str
    state: Literal["works", "skipped", "BROKEN"]
    seconds: float
    message: str = ""


def examine(info: BackendInfo, python: str | None, device: int) -> Iterator[Outcome]:
    with (
        Worker(info.platform.name, python, _DEADLINE_SECONDS) as worker,
        tempfile.TemporaryDirectory() as scratch,
    ):
        bench = Bench(worker, info, Path(scratch), device)
        for name, case in CASES.items():
            start = time.monotonic()
            try:
                case(bench)
            except Lacking as reason:
                yield Outcome(name, "skipped", 0, str(reason))
            except Exception as error:  # a bug of ours belongs in the report too
                worker.stop()
                log = worker.take_log().strip().splitlines()[-12:]
                message = "\n".join([f"{type(error).__name__}: {error}", *log])
                yield Outcome(name, "BROKEN", time.monotonic() - start, message)
            else:
                worker.take_log()
                yield Outcome(name, "works", time.monotonic() - start)
