"""NumPy's files, Polygraphy's, and a user's own loader."""

import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from polygraphy.json import save_json

from planforge.data.prepare import prepare
from planforge.data.settings import DataSettings, SetSettings
from planforge.errors import PlanforgeError
from planforge.graph.metadata import Export
from planforge.sources.export import export
from planforge.sources.settings import ModelSettings
from support import graphs, reading

MODEL = reading.signature(x=("N", "L"))
X = graphs.normal(6, 4)


def stacked(samples):
    return np.concatenate([sample.feed["x"] for sample in samples])


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npz", lambda path: np.savez(path, x=X, notes=np.arange(2))),
        ("a.npz", lambda path: np.savez_compressed(path, X=X.astype(np.float64))),
        ("a.npz", lambda path: np.savez(path, X)),
        ("a.npy", lambda path: np.save(path, np.asfortranarray(X))),
        ("a.npy", lambda path: np.save(path, X.astype(">f4"))),
        ("a.json", lambda path: save_json([{"x": X[:2]}, {"x": X[2:]}], str(path))),
    ],
)
def test_every_way_of_saving_gives_the_same_samples(tmp_path, name, save):
    save(tmp_path / name)
    for path in (tmp_path / name, tmp_path):
        found = stacked(reading.read(path, MODEL))
        assert (found.dtype, found.tolist()) == (X.dtype, X.tolist())


def test_a_folder_of_batches_whose_shapes_differ(tmp_path):
    np.savez(tmp_path / "a.npz", x=X[:2], label=[1, 0], group=["p", "q"])
    np.savez(tmp_path / "b.npz", x=X[2, :3], label=1)
    (tmp_path / "._a.npz").write_bytes(b"\0")
    batch, single = reading.read(tmp_path, MODEL)
    assert (batch.feed["x"].shape, single.feed["x"].shape) == ((2, 4), (1, 3))
    assert [(row.label, row.group) for row in batch.rows] == [(1, "p"), (0, "q")]


@pytest.mark.parametrize("name", ["y", "Y", "target", "labels"])
@pytest.mark.parametrize("dtype", [int, float])
def test_labels_under_their_usual_names(tmp_path, name, dtype):
    labels = np.arange(6, dtype=dtype)
    np.savez(tmp_path / "a.npz", features=X, **{name: labels})
    (tmp_path / "apart").mkdir()
    np.save(tmp_path / "apart/features.npy", X)
    np.save(tmp_path / f"apart/{name}.npy", labels)
    for path in ("a.npz", "apart"):
        samples = reading.read(tmp_path / path, MODEL)
        assert [(s.rows[0].label, s.expected) for s in samples] == [(i, {}) for i in range(6)]


def test_a_saved_output_called_y_is_no_label(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=X[:, :2])
    first = reading.read(tmp_path / "a.npz", MODEL)[0]
    assert (first.rows[0].label, first.expected["y"].tolist()) == (None, X[:1, :2].tolist())


def test_files_of_one_name_in_several_folders_all_count(tmp_path):
    for day in range(2):
        (tmp_path / f"day{day}").mkdir()
        np.save(tmp_path / f"day{day}/x.npy", X[3 * day : 3 * day + 3])
        np.save(tmp_path / f"day{day}/label.npy", [day] * 3)
    samples = reading.read(tmp_path, MODEL)
    assert stacked(samples).tolist() == X.tolist()
    assert [sample.rows[0].label for sample in samples] == [0, 0, 0, 1, 1, 1]


def test_labels_in_bytes(tmp_path):
    np.savez(tmp_path / "a.npz", x=X[:2], label=["thé".encode(), "café".encode()])
    samples = reading.read(tmp_path / "a.npz", MODEL, classes=["café", "thé"])
    assert [sample.rows[0].label for sample in samples] == [1, 0]


@pytest.mark.parametrize(("dims", "steps"), [(("T", "N", 3), 5), (("time", "batch", 3), 4)])
def test_labels_of_a_time_first_input_name_the_cause(tmp_path, dims, steps):
    for name in "ab":
        np.savez(tmp_path / f"{name}.npz", x=graphs.normal(steps, 4, 3), label=np.arange(4))
    for path in (tmp_path, tmp_path / "a.npz"):
        with pytest.raises(PlanforgeError, match="time-first"):
            reading.read(path, reading.signature(x=dims))


LOADER = """
import numpy as np

def load_data(count=2):
    buffer = np.zeros((1, 4), np.float32)
    for index in range(count):
        buffer[:] = 6 / (3 - index)
        yield {"x": buffer}
"""


def test_a_script_or_a_callable_that_reuses_its_buffer(tmp_path, monkeypatch):
    (tmp_path / "own_samples.py").write_text(LOADER)
    monkeypatch.syspath_prepend(tmp_path)
    assert stacked(reading.read(tmp_path / "own_samples.py", MODEL))[:, 0].tolist() == [2, 3]
    loader = {"loader": "own_samples:load_data"}
    samples = reading.read(None, MODEL, **loader, loader_args={"count": 3})
    assert stacked(samples)[:, 0].tolist() == [2, 3, 6]
    with pytest.raises(PlanforgeError, match=r"ZeroDivisionError.*own_samples.py, line 7"):
        reading.read(None, MODEL, **loader, loader_args={"count": 4})


class Trap:
    def __reduce__(self):
        return pytest.fail, ("this was unpickled",)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.where(np.arange(6)[:, None] == 3, np.nan, X)}, "a.npz, sample 3: .* NaN"),
        ({"x": X.astype(str)}, "a.npz, sample 0: input 'x' is"),
        ({"x": X.astype(np.uint8)}, "raw pixels"),
        ({"x": X[:, :3]}, r"a.npz, sample 0: .*'x' has shape \[1, 3\]"),
        ({"x": X[0]}, r"a.npz: array 'x' has shape \[4\]"),
        ({"a": X, "b": X}, "a.npz has no array for input 'x'"),
        ({"x": X, "label": [1]}, "different numbers of samples"),
        ({"x": X, "label": [b"\xe9"] * 6}, "sample 0 has a label .* not UTF-8"),
        ({"x": X, "y": [1] * 6, "target": [2] * 6}, "could be y or target"),
        ({"x": np.array([Trap()])}, "pickled Python objects"),
    ],
)
def test_faulty_arrays_name_the_file_and_the_sample(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(PlanforgeError, match=message):
        reading.read(tmp_path / "a.npz", reading.signature(x=("N", 4)))


def test_cut_and_oversize_files_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=X)
    np.save(tmp_path / "a.npy", X)
    save_json([{"x": X}], str(tmp_path / "a.json"))
    for path in list(tmp_path.iterdir()):
        path.write_bytes(path.read_bytes()[:-30])
        with pytest.raises(PlanforgeError, match=rf"{path.name} is (cut short|not a whole)"):
            reading.read(path, MODEL)
    with (tmp_path / "a.npy").open("wb") as stream:
        header = {"descr": "<f4", "fortran_order": False, "shape": (1, 1 << 40)}
        np.lib.format.write_array_header_1_0(stream, header)
    with pytest.raises(PlanforgeError, match="the limit is 1024 MB"):
        reading.read(tmp_path / "a.npy", MODEL)


@pytest.fixture
def prepared(tmp_path):
    onnx.save(
        graphs.model("g (float[N,L] x) => (float[N,L] y) { y = Relu(x) }"), tmp_path / "m.onnx"
    )
    exported = Export(tmp_path / "export")
    export(ModelSettings(path=str(tmp_path / "m.onnx")), Path, exported)

    def run(name, **settings):
        (tmp_path / name).mkdir()
        return prepare(DataSettings(**settings), tmp_path.joinpath, exported, tmp_path / name)

    return run


@pytest.mark.extended
def test_memory_stays_flat_at_ten_times_the_samples(tmp_path, prepared):
    peaks = []
    for count in (40, 400):
        np.savez(tmp_path / "a.npz", x=graphs.normal(count, 50_000))
        tracemalloc.start()
        prepared(f"of{count}", path="a.npz")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_users_may_name_the_sets_but_not_share_samples_between_them(tmp_path, prepared):
    for name, rows in {"a": X[:1], "b": X[1:3], "c": X[3:], "leaky": X[2:]}.items():
        np.save(tmp_path / f"{name}.npy", rows)
    facts = prepared("apart", sets=SetSettings("a.npy", "b.npy", "c.npy"))
    assert [one.samples for one in facts.values()] == [1, 2, 3]
    with pytest.raises(
        PlanforgeError, match=r"b.npy, sample 1 and leaky.npy, sample 0 are the same"
    ):
        prepared("shared", sets=SetSettings("a.npy", "b.npy", "leaky.npy"))
