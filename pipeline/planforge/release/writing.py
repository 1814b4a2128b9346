"""The serialize stage: the validated bytes, unchanged, with their manifest."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from planforge.backends.protocol import Layer
from planforge.errors import PlanforgeError
from planforge.io import digests, folders, records
from planforge.precision.sensitivity.ladder import Ladder
from planforge.release import describing
from planforge.release.describing import Origin
from planforge.release.next_steps import next_steps
from planforge.release.redaction import Redactor
from planforge.release.report.page import render
from planforge.release.settings import ReleaseSettings
from planforge.runtime.manifest import MANIFEST_FILE, Manifest
from planforge.runtime.recorded_sample import SAMPLE_FILE
from planforge.runtime.verify import verify
from planforge.tuning.trials.results import Shortlist, Trial, Verdict, write_trials


@dataclass(frozen=True)
class Results:
    """What the earlier stages left."""

    finalists: Path
    shortlist: Shortlist
    verdict: Verdict
    sample: Path
    trials: Sequence[Trial]
    ladders: Mapping[str, Ladder]
    add_processing: Callable[[Path], None]  # writes its files into the release


def write_release(
    destination: Path,
    settings: ReleaseSettings,
    origin: Origin,
    results: Results,
    local_folders: Sequence[Path],
) -> Manifest:
    """`local_folders` are this machine's, and are cut out of every message."""
    with folders.atomic(destination) as folder:
        _copy_files(results, folder)
        results.add_processing(folder)
        layers = records.parse(
            dict[str, list[Layer]], json.loads((folder / "layers.json").read_bytes())
        )
        redact = Redactor([str(path) for path in local_folders], _names(results, layers))
        trials = [
            replace(t, message=redact(t.message), gates=describing.redacted(t.gates, redact))
            for t in results.trials
        ]
        write_trials(folder / "trials.jsonl", trials)
        manifest = describing.describe(
            destination,
            settings,
            origin,
            results.shortlist,
            results.verdict,
            digests.of_each_file(folder),
            redact,
        )
        on_gpu = results.shortlist.platform.compute_capability  # a CPU gains little from fusion
        steps = next_steps(
            results.shortlist, results.verdict, trials, layers["winner"] if on_gpu else ()
        )
        manifest = replace(manifest, next_steps=tuple(map(redact, steps)))
        page = folder / "report.html"
        page.write_text(render(manifest, trials, results.ladders, layers), encoding="utf-8")
        files = manifest.files | {page.name: digests.of_file(page)}
        records.write(folder / MANIFEST_FILE, replace(manifest, files=dict(sorted(files.items()))))
        if settings.signing_key_env:
            from planforge.release import signing  # it imports cryptography

            key = signing.key_from_environment(settings.signing_key_env, origin.key_id)
            signing.sign(folder, key)
        return verify(folder)


def _copy_files(results: Results, folder: Path) -> None:
    finalists, winner = results.finalists, results.verdict.winner
    for file in (finalists / winner.folder).iterdir():
        shutil.copyfile(file, folder / file.name)
    if digests.of_folder(folder) != winner.sha256:
        raise PlanforgeError(
            f"the engine in {finalists} is not the one that was validated. Run `dvc checkout`."
        )
    for file in (finalists / winner.extras).iterdir():
        shutil.copyfile(file, folder / file.name)
    for name in results.shortlist.plugins:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(finalists / name, folder / name)
    shutil.copyfile(results.sample, folder / SAMPLE_FILE)


def _names(results: Results, layers: Mapping[str, Sequence[Layer]]) -> set[str]:
    signature = results.shortlist.signature
    return {
        *(spec.name for spec in (*signature.inputs, *signature.outputs)),
        *(layer.name for side in layers.values() for layer in side),
        *(n for ladder in results.ladders.values() for g in ladder.groups for n in g.nodes),
        *results.verdict.winner.kept_high,
    }
