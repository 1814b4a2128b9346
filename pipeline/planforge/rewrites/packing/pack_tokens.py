import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from planforge.graph.edit import Editor
from planforge.rewrites.packing import packed_graph, packing_study
from planforge.rewrites.packing.packed_region import Declined
from planforge.rewrites.packing.packing_study import Study
from planforge.rewrites.rewrite import Rewrite
from planforge.routes.knob import FIRST_GUESS
from planforge.shapes.packing import KNOB
from planforge.shapes.profile import Profile


@dataclass
class PackTokens(Rewrite):
    """Put several sequences in a row, and leave out their padding. Needs the `loader` interface.

    The graph gains two inputs and an output, which `shapes/packing.py` describes.
    """

    name, order, needs, lowest_opset = KNOB, 0, ("attention",), 17
    offers = dict.fromkeys(("compiler", "gpu", "cpu"), FIRST_GUESS)

    study: Study | None = None  # of this model and dialect, so that it need not be run again

    def examine(self, model: ir.Model, profiles: Sequence[Profile] = ()) -> Study:
        """Raises `Declined`, with the reason."""
        return packing_study.study(self.prepared(model), profiles)

    def rewrite(self, editor: Editor) -> None:
        with contextlib.suppress(Declined):
            copy = Editor(editor.model.clone())
            study = self.study or packing_study.study(copy.model)
            packed_graph.pack(copy, study.packing, study.observations)
            editor.model = copy.model
