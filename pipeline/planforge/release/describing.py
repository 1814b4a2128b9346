"""The manifest of a release that is being written."""

import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from planforge.backends.protocol import Platform
from planforge.backends.registry import declared
from planforge.io import digests
from planforge.release.redaction import Redactor, portable_command
from planforge.release.settings import ReleaseSettings
from planforge.runtime.manifest import (
    NARROWED_FORMAT,
    PACKED_FORMAT,
    BackendRecord,
    GateResult,
    Latency,
    Manifest,
)
from planforge.shapes import narrowing
from planforge.shapes.signature import Signature
from planforge.tuning.trials.results import Shortlist, Verdict
from planforge.version import __version__


@dataclass(frozen=True)
class Origin:
    """What the compose stage knows of a release."""

    config: dict[str, Any]  # without paths or secrets
    software: dict[str, str | None]
    runtime_defaults: dict[str, str]  # the knobs that take effect when the engine is loaded
    key_id: str | None  # of the key that must sign it


def describe(
    destination: Path,
    settings: ReleaseSettings,
    origin: Origin,
    shortlist: Shortlist,
    verdict: Verdict,
    files: dict[str, str],
    redact: Redactor,
) -> Manifest:
    platform, winner = shortlist.platform, verdict.winner
    knobs = shortlist.options | winner.route
    packing = shortlist.packing_of(winner)
    is_narrowed = knobs.get(narrowing.KNOB) == "on"
    built = narrowing.as_narrowed(shortlist.signature) if is_narrowed else shortlist.signature
    return Manifest(
        format_version=NARROWED_FORMAT if is_narrowed else PACKED_FORMAT if packing else 1,
        target=destination.name,
        backend=BackendRecord(
            platform.name,
            platform.versions,
            platform.device,
            platform.compute_capability,
            shortlist.options,
            shortlist.plugins,
        ),
        route=winner.route,
        changes=winner.changes,
        runtime_knobs={n: knobs.get(n, default) for n, default in origin.runtime_defaults.items()},
        latency_ms=Latency(shortlist.default_latency_ms, winner.latency_ms),
        objective=shortlist.objective,
        samples_per_second=shortlist.samples_per_call * 1000 / winner.latency_ms,
        speedup=winner.speedup,
        plain=winner.plain,
        precision_share=winner.precision_share,
        kept_high=winner.kept_high,
        workarounds={op: redact(text) for op, text in winner.workarounds.items()},
        inputs=shortlist.signature.inputs,
        outputs=shortlist.signature.outputs,
        engine_dtypes=engine_dtypes(platform, built),
        profiles=shortlist.profiles,
        gates=redacted(verdict.gates, redact),
        rejected_finalists=tuple(replace(r, reason=redact(r.reason)) for r in verdict.rejected),
        random_data=verdict.random_data,
        provenance=_provenance(destination, origin, shortlist, verdict, files, redact),
        files=files,
        metadata=settings.metadata,
        packing=packing,
        serving=winner.serving,
    )


def redacted(gates: Iterable[GateResult], redact: Redactor) -> tuple[GateResult, ...]:
    return tuple(replace(gate, note=redact(gate.note)) for gate in gates)


def engine_dtypes(platform: Platform, signature: Signature) -> dict[str, str]:
    narrowed = declared(platform.name).narrowed_types(platform)
    return {s.name: narrowed.get(s.dtype, s.dtype) for s in (*signature.inputs, *signature.outputs)}


def _provenance(
    destination: Path,
    origin: Origin,
    shortlist: Shortlist,
    verdict: Verdict,
    files: Mapping[str, str],
    redact: Redactor,
) -> dict[str, Any]:
    earlier = {**shortlist.provenance, **verdict.provenance}
    if rebuild := earlier.get("rebuild"):
        failed = {way: redact(why) for way, why in rebuild["failed"].items()}
        earlier["rebuild"] = rebuild | {"failed": failed}
    engine, command = declared(shortlist.platform.name).engine_file, verdict.winner.command
    copies = [f"{destination.parent.name}/{destination.name}/{p}" for p in shortlist.plugins]
    commit = _git("rev-parse", "--verify", "HEAD")
    # dvc.lock is being rewritten by this very run.
    edits = _git("status", "--porcelain", "--untracked-files=no", "--", ".", ":!dvc.lock")
    return {
        "planforge": __version__,
        "software": origin.software,
        "git_commit": commit,
        "git_dirty": bool(edits) if commit else None,
        "engine": {"file": engine, "sha256": files[engine]},
        **earlier,
        "timing_cache": files.get("timing.cache"),
        "plugins": {name: files[name] for name in shortlist.plugins},
        "command": command and portable_command(command, copies),
        "config": {"sha256": digests.of_value(origin.config), "settings": origin.config},
    }


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.strip()
