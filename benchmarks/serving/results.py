"""The figures as JSON, and as the manual's table. A run that was cut short has only some."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.waiting import manual

from planforge.io import records
from planforge.release import wording

FILE = Path(__file__).with_name("results.json")
Results = Mapping[str, Mapping[str, Any]]  # by "BACKEND WORKLOAD"


def read(file: Path) -> Results:
    return json.loads(file.read_bytes()) if file.exists() else {}


def keep(new: Results, file: Path) -> None:
    """The manual follows the repository's file."""
    known = {**read(file), **new}
    records.write_atomically(file, f"{json.dumps(known, indent=1, sort_keys=True)}\n".encode())
    if file.resolve() == FILE.resolve():
        manual.PAGE.write_text(page_with(manual.PAGE.read_text(), known))


def page_with(page: str, results: Results) -> str:
    return manual.with_part(page, "benchmarks.serving", text(results))


def text(results: Results) -> str:
    header = "Backend", "Workload", "Inputs", "Release", "Baseline", "Speed-up"
    rows, notes = [header], []
    for key, result in sorted(results.items()):
        backend, name = key.split()
        rows += [(f"`{backend}`", name, *row) for row in _rows(result)]
        notes.append(f"- `{backend}`, {name}: {_note(result)}\n")
    return f"{manual.table(rows)}\n{''.join(notes)}" if results else "There are no figures yet.\n"


def _rows(result: Mapping[str, Any]) -> Iterator[Sequence[str]]:
    tuned, loader = result["tuned"], result.get("loader", {})
    for inputs in ("device", "host"):
        if race := result.get(f"race from {inputs}"):
            theirs = f"{race['name']}: {_served(race['baseline'])}"
            gain = "{value:.2f}x ({low:.2f} to {high:.2f})".format(**race["speedup"])
            yield wording.inputs_from(inputs), _served(race["release"]), theirs, gain
        elif inputs == tuned["inputs"]:
            yield wording.inputs_from(inputs), _served(tuned), "", ""
    for name in ("host_arrays", "ordinary arrays"):
        if name in loader:
            yield f"`run` on {name}", _served(tuned | loader[name]), "", ""
    if "predict" in loader:
        ours, theirs = (loader[name]["samples_per_second"] for name in ("predict", "export"))
        plain = f"FP32, default session: {wording.rate(theirs)}/s"
        yield "`predict` on raw text", f"{wording.rate(ours)}/s", plain, f"{ours / theirs:.2f}x"


def _served(point: Mapping[str, Any]) -> str:
    rate = wording.rate(point["samples_per_second"])
    return f"{rate}/s at {point['batch']} by {point['streams']}, p99 {point['p99_ms']:.3g} ms"


def _note(result: Mapping[str, Any]) -> str:
    backend, route = result["backend"], " ".join(map("=".join, result["route"].items()))
    parts = [f"`{route}`" if route else "The default route"]
    parts[0] += f" on {backend['device']}, runtime {backend['versions']['runtime']}"
    if result["set"]:
        parts.append(f"With `{' '.join(result['set'])}`")
    if top1 := result.get("top1"):
        share = top1["release"] / top1["fp32"]
        parts.append(f"Top-1 is {top1['release']:.2%}, {share:.2%} of FP32's")
    if correlation := result.get("loader", {}).get("correlation"):
        parts.append(f"Its scores correlate {correlation:.4f} with FP32's")
    return ". ".join(parts) + "."
