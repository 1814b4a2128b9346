"""What a build needs to know of its graph."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Variant:
    """The exported graph after one route's graph knobs."""

    node_names: tuple[str, ...]
    precision_share: dict[str, float]
    reduced_precisions: tuple[str, ...] = ()
    kept_high: dict[str, str] = field(default_factory=dict)  # node -> its precision, and why
    keep_fp32: tuple[str, ...] = ()  # the outputs of the nodes that stay FP32
    workarounds: dict[str, str] = field(default_factory=dict)  # see `recipe.Workarounds`
