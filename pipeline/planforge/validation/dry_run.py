"""Finding the gates that cannot work, before anything is calibrated or built."""

from collections.abc import Callable, Iterator

from planforge.accuracy.gate import Gate
from planforge.accuracy.settings import GateSettings
from planforge.data.batches.layout import Layout
from planforge.data.sample import Sample
from planforge.data.sets.sample_set import Preview
from planforge.errors import PlanforgeError
from planforge.io.frames import Arrays
from planforge.shapes.signature import Signature
from planforge.tuning import advice


class DryRun:
    """Stops only when no target is left whose gate works. The others fail again in `tune`."""

    def __init__(
        self, gates: dict[str, GateSettings], signature: Signature, note: Callable[[str], None]
    ) -> None:
        self._gates, self._signature, self._note = dict(gates), signature, note

    def check(self, preview: Preview | None = None) -> None:
        """Without samples, the model's outputs are all that the gates are held against."""
        problems = []
        for target, settings in list(self._gates.items()):
            try:
                self._try(settings, preview)
            except PlanforgeError as error:
                problems.append(f"the gate of target {target} cannot work: {error}")
                del self._gates[target]
        if problems and not self._gates:
            raise PlanforgeError("\n".join(problems))
        for problem in problems:
            self._note(f"warning: {problem}")

    def _try(self, settings: GateSettings, preview: Preview | None) -> None:
        if preview is None:
            Gate.of(settings, self._signature, Layout())
            return
        gate = Gate.of(settings, self._signature, preview.layout, preview.class_outputs)
        outputs: Arrays = {}

        def samples() -> Iterator[Sample]:
            for sample in preview.samples:
                outputs.update(sample.expected)
                yield sample

        if not preview.is_whole:  # a score may need more samples, such as some of each class
            gate.compare(samples(), lambda feed: outputs)
            return
        results = gate.judge(gate.measure(samples(), lambda feed: outputs), "selection")
        if failed := [result for result in results if not result.passed]:
            reasons = "; ".join(map(str, failed))
            raise PlanforgeError(
                f"FP32 fails against itself: {reasons}.\n{advice.fix_for({}, {}, failed)}"
            )
