"""A release's top-1 accuracy beside FP32's. Run it in a project that `dvc repro` has built."""

import itertools

import numpy as np

from planforge.backends.worker import Worker
from planforge.data import batching
from planforge.data.split import SETS
from planforge.project.composing import Project
from planforge.project.workspace import Workspace
from planforge.runtime.engine import engine_spec
from planforge.runtime.verify import verify


def main():
    workspace = Workspace()
    release, backend = workspace.release("main"), Project(workspace).settings("main").backend
    manifest = verify(release)
    sets = [workspace.sample_set("main", name) for name in SETS]
    output, layout = manifest.outputs[0].name, sets[0].facts().layout

    def hits(batch, outputs):
        return [
            row.label == v.argmax() for row, v in zip(batch.rows, outputs[output], strict=False)
        ]

    reference = [[hit for s in one.samples for hit in hits(s, s.expected)] for one in sets]
    everything, unseen = np.concatenate(reference), np.concatenate(reference[1:])
    spec = engine_spec(manifest, release, backend.device)
    samples = itertools.chain(sets[1].samples, sets[2].samples)
    with Worker(manifest.backend.name, backend.python) as worker, worker.load(spec) as engine:
        batches = batching.batches(samples, manifest.profiles, layout)
        ours = np.mean([hit for batch in batches for hit in hits(batch, engine.run(batch.feed))])
    print(f"FP32 on all {len(everything)} samples: {everything.mean():.2%}")
    print(f"on the {len(unseen)} not used for calibration: FP32 {unseen.mean():.2%}, ", end="")
    print(f"release {ours:.2%}, which is {ours / unseen.mean():.2%} of it")


if __name__ == "__main__":
    main()
