"""What a rewrite declares. A subclass in any module of this package becomes a knob."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import onnx_ir as ir

from planforge.backends.protocol import Dialect
from planforge.graph import cleanup, opset
from planforge.graph.edit import Editor
from planforge.graph.outline import wiring
from planforge.routes.knob import FIRST_GUESS, ON_OFF, THOROUGH, Offer

ON_GPUS = {"compiler": FIRST_GUESS, "gpu": FIRST_GUESS, "cpu": THOROUGH}


@dataclass
class Rewrite(ir.passes.FunctionalPass):
    """Its docstring's first line is the knob's help. What it cannot prove right, it leaves."""

    name: ClassVar[str]
    order: ClassVar[int]  # the lowest is applied first
    # For each `Dialect.kind` that has this rewrite, how it is searched there.
    offers: ClassVar[Mapping[str, Offer]]
    values: ClassVar[tuple[str, ...]] = ON_OFF
    exact: ClassVar[bool] = True  # it changes results by rounding only
    domain: ClassVar[str | None] = None  # of the ops that it writes, if not ONNX's own
    lowest_opset: ClassVar[int] = 0
    # It goes before the precision, so what it makes must have the export's names and values.
    before_precision: ClassVar[bool] = False
    # Traits of which a model needs one. Without any, it is tried on the export to see.
    needs: ClassVar[tuple[str, ...]] = ()
    # Later rewrites that show it more to change. Those that are on are applied before it too.
    helped_by: ClassVar[tuple[type["Rewrite"], ...]] = ()

    value: str = "on"
    dialect: Dialect = field(default_factory=lambda: Dialect(23, ()))
    fixed_dims: Mapping[str, int] = field(default_factory=dict)  # by every profile

    @classmethod
    def suits(cls, dialect: Dialect) -> bool:
        return dialect.kind in cls.offers and cls.domain in (None, *dialect.domains)

    @classmethod
    def offer(cls, dialect: Dialect) -> Offer:
        return cls.offers[dialect.kind]

    @abc.abstractmethod
    def rewrite(self, editor: Editor) -> None:
        """Edits `editor.model`, which is a copy, or puts another model in its place."""

    def unquantized(self, model: ir.Model) -> dict[str, str]:
        """The nodes that it could not rewrite once they had scales, each with the reason."""
        return {}

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        return self.apply_to(self.prepared(model))

    def prepared(self, model: ir.Model) -> ir.Model:
        copy = model.clone()
        if self.lowest_opset:
            copy = opset.convert(copy, self.lowest_opset, self.dialect.max_opset)
        cleanup.infer_types(copy)
        return copy

    def apply_to(self, model: ir.Model) -> ir.passes.PassResult:
        """For a model whose shapes are inferred already, and that may be changed."""
        editor, before = Editor(model), _structure(model)
        self.rewrite(editor)
        editor.finish()
        return ir.passes.PassResult(editor.model, _structure(editor.model) != before)


def _structure(model: ir.Model) -> object:
    return [str(value.shape) for value in model.graph.inputs], set(wiring(model).values())
