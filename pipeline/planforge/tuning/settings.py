from dataclasses import dataclass, field
from typing import Literal

from planforge.errors import ConfigError
from planforge.trials.settings import TimingSettings


@dataclass(frozen=True)
class BudgetSettings:
    trials: int | None = 16
    """The most routes to try. The default route and the space's first are always tried."""
    seconds: float | None = None
    """No trial starts once the trials so far have taken this long."""


@dataclass(frozen=True)
class TuneSettings:
    search: Literal["auto"] = "auto"
    """The search strategy."""
    budget: BudgetSettings = field(default_factory=BudgetSettings)
    seed: int = 0
    """Seeds the search, and the order in which finalists are timed."""
    finalists: int = 3
    """How many of the fastest routes are timed again and kept for validation."""
    deadline_seconds: float = 1800
    """The longest that one build, or one run of an engine, may take."""
    timing: TimingSettings = field(default_factory=TimingSettings)

    def check(self) -> None:
        for key, value in {
            "budget.trials": self.budget.trials,
            "budget.seconds": self.budget.seconds,
            "finalists": self.finalists,
            "deadline_seconds": self.deadline_seconds,
            "timing.seconds": self.timing.seconds,
            "timing.batches": self.timing.batches,
        }.items():
            if value is not None and not value > 0:
                raise ConfigError(
                    f"tune.{key}", value, "it is not positive.", "use a number above 0."
                )
