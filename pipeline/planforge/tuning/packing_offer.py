"""Whether a search tries packing: the release must allow it, the graph too, and it must pay."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from planforge.backends.packer import Packer
from planforge.data.batches.layout import Layout
from planforge.graph import files
from planforge.graph.metadata import Export
from planforge.io import records
from planforge.io.frames import Array
from planforge.rewrites.packing.pack_tokens import PackTokens
from planforge.rewrites.packing.packed_region import Declined
from planforge.rewrites.packing.packing_study import Study
from planforge.shapes.packing import KNOB, SLOTS, Packing
from planforge.shapes.profile import Profile, tightest
from planforge.tuning.target import Target
from planforge.tuning.trials.workloads import Workload

# Packing has its own cost, and makes attention's mask larger.
_LEAST_GAIN = 1.15
# A GPU works through this many positions of a small encoder in about the time that packing takes.
_SURE_SAVING = 2048
_SHORT_ROW, _MOST_GROWTH = 128, 1.5  # up to here, attention is a small part of a row's work


@dataclass(frozen=True)
class PackingOffer:
    target: Target  # with the knob withdrawn, unless it is to be searched
    study: Study | None = None  # if a route may pack
    notes: tuple[str, ...] = ()  # for the summary


def offer(
    target: Target,
    export: Export,
    layout: Layout,
    profiles: Sequence[Profile],
    work: Workload,
    rebuilds: bool,
    saved: Path,
) -> PackingOffer:
    """A rebuild may have a packed route. The study is `saved` for a search that is resumed."""
    facts, dialect, mask = export.facts(), target.host.info.dialect, layout.mask
    if "attention" not in facts.traits or all(len(s.dims) != 2 for s in facts.signature.inputs):
        return PackingOffer(target.without_packing("the model has no masked attention"))

    def gain(packing: Packing) -> float:
        return _gain(Packer(packing, dialect.on_gpu), profiles, work)

    at_best = gain(Packing(mask, (), ())) if mask else 0
    could_pay = at_best >= _LEAST_GAIN
    if target.interface == "plain" and not could_pay:
        return PackingOffer(target)
    own = target.space.entries_for(target.host.info.platform.name)
    if not (could_pay or rebuilds or KNOB in {*own, *target.options}):
        note = (
            f"Packing was not tried, as it would save only {max(1 - 1 / (at_best or 1), 0):.0%} of "
            f"the timed batches' positions. To try it anyway, set space.knobs.{KNOB}=on"
        )
        return PackingOffer(target.without_packing(), notes=(note,) if mask else ())
    try:
        if not saved.exists():
            model = files.load(export.graph)
            records.write(saved, PackTokens(dialect=dialect).examine(model, profiles))
        study = records.read(Study, saved)
        firsts = (feed[study.packing.mask][:, 0] for feed in work.feeds)
        if study.packing.needs_first and not all(first.all() for first in firsts):
            raise Declined("its head reads position 0, which is padding in the samples")
        if study.packing.outputs and study.packing.mask != mask:
            raise Declined(
                "the gates would compare its outputs on padding too. "
                f"Set data.mask={study.packing.mask}"
            )
        if whole := [name for name in study.packing.outputs if name not in layout.sequence_outputs]:
            raise Declined(
                f"the gates compare {whole[0]!r} on padding too: neither its shape nor the "
                "samples' lengths show that it has a value for each token"
            )
    except Declined as error:
        why = f"the model cannot be packed, as {error}"
        notes = (f"Work on padding is not skipped: {why}",) if could_pay else ()
        return PackingOffer(target.without_packing(why), notes=notes)
    pays = study.packing.mask == mask and (times := gain(study.packing)) >= _LEAST_GAIN
    if target.interface == "loader":
        if pays and dialect.compiles and _suits_one_length(study.packing, profiles, work):
            study = replace(study, packing=replace(study.packing, one_length=True))
        if pays and dialect.on_gpu:
            padded, packed = _positions(Packer(study.packing, True), profiles, work)
            target = replace(target, doubted=(KNOB,) * (padded - packed < _SURE_SAVING))
        return PackingOffer(target if pays else target.without_packing(), study)
    if not pays:
        return PackingOffer(target)
    padding = 1 - _mean([(feed[study.packing.mask] != 0).mean() for feed in work.feeds], work)
    note = (
        f"{padding:.0%} of the timed batches is padding. With release.interface=loader it can be "
        f"left out, for up to {times:.1f}x the speed. The engine then needs `planforge.load`"
    )
    return PackingOffer(target, notes=(note,))


def _suits_one_length(packing: Packing, profiles: Sequence[Profile], work: Workload) -> bool:
    """A compiler picks faster kernels for a fixed length. But a short batch leaves more empty."""
    if packing.outputs or not packing.extendable:
        return False
    longest = _mean([packing.longest(profiles[tightest(profiles, f)]) for f in work.feeds], work)
    usual = _mean([feed[packing.mask].shape[1] for feed in work.feeds], work)
    own, fixed = (
        _gain(Packer(replace(packing, one_length=one), True), profiles, work)
        for one in (False, True)
    )
    return longest <= max(_SHORT_ROW, _MOST_GROWTH * usual) and fixed * _LEAST_GAIN >= own


def _gain(packer: Packer, profiles: Sequence[Profile], work: Workload) -> float:
    padded, packed = _positions(packer, profiles, work)
    return padded / max(packed, 1)


def _positions(packer: Packer, profiles: Sequence[Profile], work: Workload) -> tuple[float, float]:
    """Of a mean batch, as it is padded and once it is packed."""
    name, padded, packed = packer.packing.mask, [], []
    for feed in work.feeds:
        mask: Array = feed[name] != 0
        longest = profiles[tightest(profiles, feed)].shapes[name].max[1]
        padded.append(mask.size)
        packed.append(packer.pack(mask, packer.length(mask.shape[1], longest))[SLOTS][0].size)
    return _mean(padded, work), _mean(packed, work)


def _mean(values: Sequence[float], work: Workload) -> float:
    return float(np.average(values, weights=work.weights))
