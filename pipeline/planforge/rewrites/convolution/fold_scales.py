from planforge.graph import conv_scales
from planforge.graph.edit import Editor
from planforge.rewrites.rewrite import Rewrite
from planforge.routes.knob import FIRST_GUESS


class FoldScales(Rewrite):
    """Fold a frozen batch normalization, a scale and a shift of each channel, into its convolution.

    Runtimes do so themselves in FP16. Left in a quantized graph, it parts each convolution from
    the sum and the quantizer that follow.
    """

    name, order, before_precision = "fold_scales", 5, True
    offers = dict.fromkeys(("compiler", "gpu", "cpu"), FIRST_GUESS)

    def rewrite(self, editor: Editor) -> None:
        conv_scales.fold(editor)
