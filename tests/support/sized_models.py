"""Models whose inputs must agree with each other, and samples for them."""

import numpy as np
import onnx

from planforge.data.formats.arrays import ready_batch
from planforge.graph import files, interface
from planforge.graph.reference import Reference
from support import graphs


def opened(folder, proto, feeds):
    """The signature, the feeds as ready batches, and the reference."""
    onnx.save(proto, folder / "model.onnx")
    signature = interface.signature(files.load(folder))
    samples = [ready_batch(feed, f"batch {i}", signature) for i, feed in enumerate(feeds)]
    return signature, samples, Reference(folder)


def decoder(slices_mask=False):
    """total = past + new, or at least that"""
    text = f"""g (float[n,new,4] x, float[n,total] mask, float[n,past,4] cache)
    => (float[n,t,5] y) {{
        keys = Concat<axis=1>(cache, x)
        count = Shape<start=1, end=2>(keys)
        sliced = Slice(mask, zero, count, last)
        column = Unsqueeze({"sliced" if slices_mask else "mask"}, last)
        y = Concat<axis=2>(keys, column)
    }}"""
    return graphs.model(text, zero=[0], last=[-1])


def step(past, new):
    x, cache = graphs.normal(1, new, 4), graphs.normal(1, past, 4)
    return {"x": x, "mask": np.ones((1, past + new), np.float32), "cache": cache}


STEPS = [step(0, 4 + i % 5) if i % 4 == 0 else step(4 + i % 17, 1) for i in range(40)]


def framer():
    """frames = samples // 160"""
    text = """g (float[n,1,samples] wave, float[n,1,frames] pitch) => (float[n,2,frames] y) {
        energy = Conv<strides=[160]>(wave, window)
        y = Concat<axis=1>(energy, pitch)
    }"""
    return graphs.model(text, window=graphs.normal(1, 1, 160))


CLIPS = [
    {"wave": graphs.normal(1, 1, size), "pitch": graphs.normal(1, 1, size // 160)}
    for size in range(1700, 6000, 137)
]


def hourglass():
    """Height and width are multiples of 32."""
    text = """g (float[n,1,h,w] x) => (float[n,2,h,w] y) {
        small = MaxPool<kernel_shape=[32,32], strides=[32,32]>(x)
        large = Resize(small, , scales)
        y = Concat<axis=1>(x, large)
    }"""
    return graphs.model(text, scales=[1.0, 1, 32, 32])


def encoder(table=64, kernel=1):
    """It takes from `kernel` to `table` tokens."""
    text = """g (int64[n,s] ids) => (float[n,4,t] y) {
        length = Shape<start=1>(ids)
        count = Squeeze(length)
        places = Range(zero, count, one)
        placed = Gather(table, places)
        embedded = Gather(words, ids)
        sum = Add(embedded, placed)
        turned = Transpose<perm=[0,2,1]>(sum)
        y = Conv(turned, w)
    }"""
    weights = {"table": (table, 4), "words": (50, 4), "w": (4, 4, kernel)}
    return graphs.model(text, zero=0, one=1, **{k: graphs.normal(*v) for k, v in weights.items()})


def texts(rows, lengths):
    return [{"ids": np.random.default_rng(n).integers(0, 50, (rows, n))} for n in lengths]
