"""Results in a newcomer's words, for the summary and the report."""

from planforge.accuracy.score import POOLED
from planforge.runtime.manifest import Comparison, GateResult, Manifest, ServingPoint

NOT_REFUTED = (
    '"Not refuted" means that the samples are too few to prove that the engine keeps the limit, '
    "or that it misses it."
)
_OWN_CHECKS = {
    "row_leak": "effect of one row on another",
    "overlap": "effect of one call on another",
    "real_noise": "distance from an FP32 draw, over that between two",
}
_METRICS = {
    "top_k": "accuracy against the labels",
    "classification": "same answer as FP32",
    "embedding": "similarity to FP32's embeddings",
    "worst_embedding": "similarity of the worst embedding",
    "detection": "same detections as FP32",
    "map": "mean average precision",
    "entities": "F1 of the entities",
    "answers": "overlap with FP32's answers",
    "scores": "rank correlation with FP32's scores",
    "miou": "mean intersection over union",
    "psnr": "PSNR against FP32 in dB",
    "worst_psnr": "PSNR of the worst sample in dB",
    "word_accuracy": "one minus the word error rate",
    "custom": "your own metric",
    "relative": "relative error of the worst sample",
    "median_relative": "relative error of the median sample",
    "mismatch": "share of values that differ",
    "l0": "share of values outside the tolerance",
    "l1": "mean absolute error",
    "l2": "mean squared error",
    "lInf": "largest absolute error",
    "cosine": "cosine distance",
    "sound": "outputs are finite and rightly shaped",
}


def gate_name(result: GateResult) -> str:
    """What is measured, and the name by which the config knows the check."""
    words = _OWN_CHECKS.get(result.check) or _METRICS.get(
        result.metric, result.metric.replace("_", " ")
    )
    words += ", pooled" * result.note.startswith(POOLED)
    return words if words == result.check else f"{words} ({result.check})"


def plain_name(plain: Comparison) -> str:
    name = "plain FP16" + " with a CUDA graph" * ("cuda_graph" in plain.route)
    return name if plain.accurate else f"{name}, which fails the gates"


def rate(value: float) -> str:
    """Three digits or more, and no exponent for a large one."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def served(point: ServingPoint) -> str:
    p99 = rate(point.p99_ms)
    return f"{rate(point.samples_per_second)} samples/s at {point.place}, p99 {p99} ms"


def inputs_from(inputs: str) -> str:
    return "from host memory" if inputs == "host" else "on the device"


def serving_rival(manifest: Manifest) -> str:
    """What the release's throughput is held against. Empty if that is the release, or nothing."""
    serving, plain = manifest.serving, manifest.plain
    if not (serving and serving.plain and plain) or plain.route == manifest.changes:
        return ""
    name = plain_name(plain) if plain.route else "the default route"
    is_late = serving.plain.p99_ms > (serving.p99_limit_ms or serving.plain.p99_ms)
    return name + ", which misses the limit" * is_late
