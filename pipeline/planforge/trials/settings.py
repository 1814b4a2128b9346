from dataclasses import dataclass


@dataclass(frozen=True)
class TimingSettings:
    seconds: float = 0.5
    """The least time for which a trial is timed."""
    warmup_seconds: float = 0.2
    """How long the engine runs before that."""
    batches: int = 16
    """How many batches of real samples are cycled through, if their shapes differ."""
