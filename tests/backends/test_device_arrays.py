import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import planforge
from planforge.backends.cuda import device_arrays
from support import graphs, runtimes
from support.projects import Project, command


@pytest.mark.parametrize("dtype", ["float16", "float32", "int64", "uint8", "bool"])
def test_a_dlpack_capsule_is_read_in_place(dtype):
    """NumPy's capsules have the same layout as those of a GPU library."""
    array = np.ones((4, 1, 3), dtype)[1:]
    seen = device_arrays.from_capsule(array.__dlpack__())
    assert (seen.pointer, seen.shape, seen.dtype) == (array.ctypes.data, (3, 1, 3), array.dtype)
    with pytest.raises(planforge.PlanforgeError, match="not contiguous"):
        device_arrays.from_capsule(array.T.__dlpack__())


def test_the_cuda_array_interface_is_read_in_place():
    described = {"shape": (2, 3), "typestr": "<f4", "data": (512, False), "strides": (12, 4)}
    seen = device_arrays.view(SimpleNamespace(__cuda_array_interface__=described), None)
    assert (seen.pointer, seen.shape, seen.dtype) == (512, (2, 3), np.float32)
    with pytest.raises(planforge.PlanforgeError, match="not contiguous"):
        device_arrays.view(
            SimpleNamespace(__cuda_array_interface__=described | {"strides": (4, 8)}), None
        )


ON_DEVICE = """
import json, sys, types
sys.path.insert(0, sys.argv[1])
import numpy as np, planforge
from planforge.backends.cuda import cuda_api as cuda
outputs = []
with planforge.load(sys.argv[2], max_cuda_graphs=1) as engine:
    stream, buffers = cuda.Stream(), cuda.Buffers()
    copy, copied = cuda.driver.cuMemcpyDtoDAsync, []
    cuda.driver.cuMemcpyDtoDAsync = lambda *given: copied.append(given[1]) or copy(*given)
    for value, name in enumerate("aab"):
        x = np.full((2, 16), value, np.float32)
        target = buffers.get(name, x.shape, x.dtype)
        stream.copy(x, target)
        described = dict(shape=x.shape, typestr="<f4", data=(target.pointer, False))
        described["stream"] = stream.handle
        array = types.SimpleNamespace(__cuda_array_interface__=described)
        outputs.append(engine.run({"x": array})["y"][0].tolist())
        assert target.pointer not in copied
print(json.dumps(outputs))
"""


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["ort_cuda", "tensorrt"])
def test_a_release_takes_device_arrays_without_a_copy(backend, tmp_path):
    runtimes.require(backend)
    python = runtimes.python_for(backend)
    overrides = [
        f"backend={backend}",
        "backend.options.cuda_graph=on",
        "tune.budget.trials=1",
        "precision=tf32",
    ]
    project = Project(tmp_path, overrides=overrides + [f"backend.python={python}"] * bool(python))
    source, release = Path(planforge.__file__).parent.parent, project.build().release
    printed = command(tmp_path, python or sys.executable, "-c", ON_DEVICE, source, release)
    x = np.arange(3, dtype=np.float32).repeat(16).reshape(3, 16)
    expected = graphs.run(graphs.mlp(), {"x": x})["y"]
    np.testing.assert_allclose(json.loads(printed.stdout.splitlines()[-1]), expected, atol=3e-2)
    if backend == "ort_cuda":
        torch = pytest.importorskip("torch", reason="DLPack is tried with PyTorch")
        with planforge.load(release) as engine:
            actual = engine.run({"x": torch.from_numpy(x).cuda()})["y"]
            np.testing.assert_allclose(actual, expected, atol=3e-2)
            with pytest.raises(planforge.PlanforgeError, match="must be float32"):
                engine.run({"x": torch.from_numpy(x).cuda().half()})
