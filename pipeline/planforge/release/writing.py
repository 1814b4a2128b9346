"""The serialize stage: the validated bytes, unchanged, with their manifest."""

import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from planforge import digests, folders, records
from planforge.errors import PlanforgeError
from planforge.release import report
from planforge.release.settings import ReleaseSettings
from planforge.runtime.manifest import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    BackendRecord,
    Latency,
    Manifest,
)
from planforge.runtime.verify import verify
from planforge.trials.results import Shortlist, Trial, Verdict, write_trials
from planforge.version import __version__


def write_release(
    destination: Path,
    settings: ReleaseSettings,
    finalists: Path,
    shortlist: Shortlist,
    verdict: Verdict,
    trials: Sequence[Trial],
) -> Manifest:
    manifest = _manifest(destination.name, settings, shortlist, verdict)
    with folders.atomic(destination) as folder:
        for file in (finalists / verdict.winner.folder).iterdir():
            shutil.copyfile(file, folder / file.name)
        if digests.of_folder(folder) != verdict.winner.sha256:
            raise PlanforgeError(
                f"the engine in {finalists} is not the one that was validated. Run `dvc checkout`."
            )
        for file in (finalists / verdict.winner.extras).iterdir():
            shutil.copyfile(file, folder / file.name)
        for name in shortlist.plugins:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(finalists / name, folder / name)
        write_trials(folder / "trials.jsonl", trials)
        (folder / "report.html").write_text(report.render(manifest, trials), encoding="utf-8")
        records.write(folder / MANIFEST_FILE, replace(manifest, files=digests.of_each_file(folder)))
        return verify(folder)


def _manifest(
    target: str, settings: ReleaseSettings, shortlist: Shortlist, verdict: Verdict
) -> Manifest:
    platform, winner = shortlist.platform, verdict.winner
    return Manifest(
        format_version=FORMAT_VERSION,
        target=target,
        backend=BackendRecord(
            platform.name,
            platform.versions,
            platform.device,
            platform.compute_capability,
            shortlist.options,
            shortlist.plugins,
        ),
        route=winner.route,
        latency_ms=Latency(shortlist.default_latency_ms, winner.latency_ms),
        objective=shortlist.objective,
        samples_per_second=shortlist.samples_per_call * 1000 / winner.latency_ms,
        speedup=winner.speedup,
        precision_share=winner.precision_share,
        kept_high=winner.kept_high,
        inputs=shortlist.signature.inputs,
        outputs=shortlist.signature.outputs,
        profiles=shortlist.profiles,
        gates=verdict.gates,
        rejected_finalists=verdict.rejected,
        random_data=verdict.random_data,
        provenance={
            "planforge": __version__,
            "git_commit": _git_commit(),
            "command": winner.command,
            **shortlist.provenance,
            **verdict.provenance,
        },
        files={},
        metadata=settings.metadata,
    )


def _git_commit() -> str | None:
    try:
        command = ["git", "rev-parse", "--verify", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
