"""The rewrites that this package's modules declare, and what follows from them."""

import functools
import itertools
from collections.abc import Mapping

import onnx_ir as ir

from planforge import discovery
from planforge.backends.protocol import Dialect
from planforge.rewrites.rewrite import Rewrite
from planforge.routes.knob import Knob

REWRITES: list[type[Rewrite]] = sorted(
    discovery.defined_in("planforge.rewrites", Rewrite), key=lambda kind: (kind.order, kind.name)
)


def knobs(dialect: Dialect) -> tuple[Knob, ...]:
    return tuple(
        Knob(
            kind.name,
            "graph",
            "off",
            kind.values,
            str(kind.__doc__).splitlines()[0],
            kind.needs or (kind.name,),
            offer=kind.offer(dialect),
        )
        for kind in REWRITES
        if kind.suits(dialect)
    )


def traits(model: ir.Model) -> tuple[str, ...]:
    """The rewrites that name no traits, and that find something to change in this export."""

    @functools.cache
    def after(helpers: tuple[type[Rewrite], ...]) -> ir.Model:
        return helpers[-1]().apply_to(after(helpers[:-1]).clone()).model if helpers else model

    tried = (kind for kind in REWRITES if not kind.needs)
    return tuple(k.name for k in tried if k().apply_to(after(k.helped_by).clone()).modified)


def chosen(route: Mapping[str, str], dialect: Dialect, fixed: Mapping[str, int]) -> list[Rewrite]:
    on = [kind for kind in REWRITES if route.get(kind.name, "off") != "off"]
    steps = (step for kind in on for step in (*kind.helped_by, kind) if step in on)
    return [kind(route[kind.name], dialect, fixed) for kind, _ in itertools.groupby(steps)]
