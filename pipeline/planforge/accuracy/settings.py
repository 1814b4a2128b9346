from dataclasses import dataclass, field, replace

from planforge.errors import ConfigError, choices

LOSSES = ("l0", "l1", "l2", "lInf", "cosine", "relative", "mismatch")
_SPELLINGS = {name.lower(): name for name in LOSSES} | {"cos": "cosine"}


@dataclass(frozen=True)
class CheckSettings:
    metric: str | None = None
    """What is measured. It defaults to the check's name."""
    limit: float | None = None
    """The most that the worst sample may lose."""
    output: str | None = None
    """The output to check. It defaults to every output that the metric suits."""
    atol: float = 1e-5
    """The absolute tolerance of `l0`."""
    rtol: float = 1e-5
    """The relative tolerance of `l0`."""


@dataclass(frozen=True)
class GateSettings:
    checks: dict[str, CheckSettings] = field(default_factory=dict)
    """Checks by name. An output that none of them covers gets the default check."""

    def named_checks(self) -> dict[str, CheckSettings]:
        """The checks, each with its metric in the canonical spelling."""
        named = {}
        for name, check in self.checks.items():
            key, metric = f"gate.checks.{name}", check.metric or name
            if metric.lower() not in _SPELLINGS:
                problem = "there is no such metric."
                raise ConfigError(f"{key}.metric", metric, problem, choices(metric, LOSSES))
            if check.limit is None or not 0 <= check.limit < float("inf"):
                problem = "the check needs a finite limit of 0 or more."
                raise ConfigError(
                    f"{key}.limit", check.limit, problem, "give the largest loss allowed."
                )
            named[name] = replace(check, metric=_SPELLINGS[metric.lower()])
        return named

    def check(self) -> None:
        self.named_checks()
