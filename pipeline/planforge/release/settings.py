from dataclasses import dataclass, field


@dataclass(frozen=True)
class ReleaseSettings:
    metadata: dict[str, str] = field(default_factory=dict)
    """Text of your own, copied into the manifest."""
