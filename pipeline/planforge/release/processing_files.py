"""The files with which a release takes raw items and gives answers."""

import shutil
from dataclasses import replace
from pathlib import Path

from planforge.accuracy import checks
from planforge.accuracy.settings import GateSettings
from planforge.accuracy.tasks.registry import TASKS
from planforge.data.prepare import PREPARATION_FILE
from planforge.data.sets.sample_set import SetFacts
from planforge.io import records
from planforge.processing.description import (
    PROCESSING_FILE,
    TOKENIZER_FILE,
    Preparation,
    Processing,
    Reading,
)
from planforge.shapes.signature import Signature


def write(
    prepared: Path, facts: SetFacts, gate: GateSettings, signature: Signature, release: Path
) -> None:
    """`prepared` is where the prepare stage left what it made the samples with."""
    if not (prepared / PREPARATION_FILE).exists():
        return
    preparation, layout = records.read(Preparation, prepared / PREPARATION_FILE), facts.layout
    if preparation.text:
        shutil.copyfile(prepared / TOKENIZER_FILE, release / TOKENIZER_FILE)
    reading = _reading(gate, signature, facts)
    processing = Processing(
        preparation,
        reading and replace(reading, names=reading.names or preparation.classes),
        layout.composable,
        layout.mask,
        layout.padded,
        layout.sequence_outputs,
    )
    records.write(release / PROCESSING_FILE, processing)


def _reading(gate: GateSettings, signature: Signature, facts: SetFacts) -> Reading | None:
    """That of the first task which scores a whole output."""
    for check in checks.expand(gate, signature, facts.layout, facts.class_outputs):
        own, task = check.settings, TASKS.get(str(check.settings.metric))
        if task and task.answer and not (own.slice or check.drift):
            return Reading(
                task.answer,
                str(own.output),
                own.axis,
                check.positions,
                own.end,
                own.names,
                own.blank,
                own.activation,
                own.detection,
                own.output in facts.probability_outputs,
            )
    return None
