"""Sharing out sequences among rows, and running the result on each runtime."""

from dataclasses import replace

import numpy as np
import pytest

from planforge.backends.packer import Packer
from planforge.backends.protocol import MAX_CUDA_GRAPHS, Refused
from planforge.errors import PlanforgeError
from planforge.shapes.packing import PLACES, SLOTS, Packing
from support import encoders, graphs, runtimes
from support.encoders import texts

PACKING = Packing("m", ("m",), (), extendable=True)


@pytest.mark.parametrize("seed", range(12))
def test_each_token_has_a_slot_of_its_own_beside_its_sequence(seed):
    side, kept = ("right", "left", "anywhere")[seed % 3], ((), (0,), (0, -1), (-1,))[seed % 4]
    mask = texts(1 + 7 * seed, 5 + 3 * seed, seed, side)["attention_mask"]
    packer = Packer(replace(PACKING, kept=kept), few_shapes=seed > 5)
    packed = packer.pack(mask, length := packer.length(mask.shape[1], 40))
    present = packed["m"] != 0
    present[:, kept] = True
    places, (sequences, positions) = packed[PLACES][present], np.nonzero(present)
    token, position, sequence, key = packed[SLOTS].reshape(4, -1)
    assert token[places].tolist() == np.flatnonzero(present).tolist()
    assert (position[places] == positions).all() and (sequence[places] == sequences).all()
    assert ((key[places] == sequences) == (packed["m"][present] != 0)).all()
    assert (np.delete(key, places) == -1).all() and (np.delete(sequence, places) == -1).all()
    assert (packed[PLACES] // length == packed[PLACES][:, :1] // length).all()
    assert packed[SLOTS].shape[1] <= min(len(mask), 1.4 * present.sum() / length + 1)


def test_batches_of_one_size_need_few_shapes():
    rng, packer, shapes, padded = np.random.default_rng(0), Packer(PACKING, True), set(), set()
    for _ in range(300):
        lengths = rng.gamma(5, 19, (32, 1)).clip(8, 256).astype(int)
        mask = np.arange(lengths.max()) < lengths
        shapes.add(packer.pack(mask, packer.length(mask.shape[1], 256))[SLOTS].shape)
        padded.add(mask.shape)
    assert len(shapes) <= MAX_CUDA_GRAPHS < len(padded) / 3


def test_a_mask_of_other_values_is_refused():
    with pytest.raises(PlanforgeError, match="'m' has values other than 0 and 1"):
        Packer(PACKING, False).pack(np.array([[1, 0.5, 0]]), 3)


@pytest.mark.parametrize(
    "backend", [pytest.param("ort_cpu", marks=pytest.mark.extended), *runtimes.GPU[:2]]
)
@pytest.mark.parametrize(
    "kind", [("learned", "added", "first"), ("rotary", "window", "tokens")], ids="-".join
)
def test_a_packed_engine_takes_and_returns_what_the_model_does(bench, kind):
    proto, on_gpu = encoders.encoder(*kind), bench.backend != "ort_cpu"
    spec = bench.build_packed(proto, "fp16" if on_gpu else "fp32")
    sizes = [(8, 20), (12, 40), (1, 2), (8, 20), (8, 23), (3, 33)]
    feeds = [texts(*size, i, ("right", "left")[i % 2]) for i, size in enumerate(sizes)]
    feeds.append(texts(12, 40, shortest=40))
    for graphs_on in ("off", "on") if on_gpu else ("off",):
        with bench.load(spec, knobs=spec.knobs | {"cuda_graph": graphs_on}) as engine:
            engine.stage(feeds[:2])
            assert len(engine.measure([0, 1], 0, 0, passes=2)) == 4
            for feed in feeds * 2:
                found, expected = engine.run(feed)["y"], graphs.run(proto, feed)["y"]
                encoders.assert_close(found, expected, feed, 3e-2 if on_gpu else 2e-5)
            with pytest.raises(Refused, match="no profile fits"):
                engine.run(texts(2, 41))
    assert bench.worker.layers(spec, feeds[0])
