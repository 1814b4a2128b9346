"""The contract between a search and the tuner.

A strategy yields a batch of routes and is sent their outcomes in the same order. Its state depends
on nothing else but its seed, so feeding it a journal's outcomes again resumes it.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal

from planforge.routes.route import Route

Status = Literal["passed", "inaccurate", "refused", "crashed", "timed_out"]
# A route that is so many times slower than the best is heard as passed, with its accuracy unknown.
CLEARLY_SLOWER = 1.5


@dataclass(frozen=True)
class Outcome:
    status: Status
    latency_ms: float | None = None
    identity: str | None = None  # equal for the same engine; a different one proves nothing

    @property
    def cost(self) -> float:
        """The latency of a route that could ship, and infinity for any other."""
        return self.latency_ms if self.status == "passed" and self.latency_ms else float("inf")


Search = Generator[list[Route], list[Outcome], None]
