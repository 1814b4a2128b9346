"""A user's own module, as docs/pytorch.md shows it. These need the `torch` extra."""

import importlib
import sys

import numpy as np
import pytest

import planforge
from planforge.errors import PlanforgeError
from planforge.project.workspace import Workspace
from support import graphs
from support.projects import Project

pytestmark = pytest.mark.extended


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs the `torch` extra")


NETS = """
import torch

class Net(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(16, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout()
        )

    def forward(self, x):
        return self.layers(x)

class BakedIn(Net):
    def forward(self, x):
        return self.layers(x.reshape(2, 16))

class Branching(Net):
    def forward(self, x):
        return self.layers(x) * (2 if x.shape[0] > 1 else 1)

class Noisy(Net):
    def forward(self, x):
        return self.layers(x + torch.randn_like(x))
"""


@pytest.fixture
def project(tmp_path, monkeypatch, torch):
    project = Project(tmp_path)
    project.write("own_nets.py", NETS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "own_nets", raising=False)
    return project


def use(project, module, checkpoint=None):
    model = {"source": "torch", "module": f"own_nets:{module}", "args": {"width": 8}}
    model |= {"checkpoint": checkpoint, "inputs": {"x": {"shape": ["N", 16]}}, "outputs": ["y"]}
    project.write("conf/model/own.yaml", model)
    return project


@pytest.mark.parametrize("checkpoint", ["weights.pt", "weights.safetensors"])
def test_a_module_and_its_checkpoint_reach_a_release_with_the_same_bytes(
    project, torch, checkpoint
):
    torch.manual_seed(1)
    net = importlib.import_module("own_nets").Net(8).eval()
    if checkpoint.endswith(".pt"):
        wrapped = {f"module.{name}": tensor for name, tensor in net.state_dict().items()}
        torch.save({"epoch": 3, "state_dict": wrapped}, project.folder / checkpoint)
    else:
        pytest.importorskip("safetensors.torch").save_file(
            net.state_dict(), project.folder / checkpoint
        )
    first = use(project, "Net", checkpoint).build().manifest["provenance"]["model"]
    x = graphs.normal(5, 16)
    expected = net(torch.from_numpy(x)).detach().numpy()
    np.testing.assert_allclose(
        planforge.load(project.release).run({"x": x})["y"], expected, atol=1e-5
    )
    assert project.build().manifest["provenance"]["model"] == first


@pytest.mark.parametrize("module", ["BakedIn", "Branching"])
def test_a_baked_in_batch_size_fails_at_export(project, module):
    with pytest.raises(PlanforgeError, match=r"baked in|traced as a constant|cannot export"):
        use(project, module).build(["compose", "export"])


def test_a_module_that_draws_noise_is_exported(project):
    use(project, "Noisy").build(["compose", "export"])
    [node] = Workspace(project.folder).export("main").facts().random_nodes
    assert node.generator == "RandomNormalLike"


class Trap:
    def __reduce__(self):
        return pytest.fail, ("this was unpickled",)


@pytest.mark.parametrize(
    ("content", "message"), [(Trap(), "never loaded"), ({"other": 1}, "does not fit the model")]
)
def test_a_bad_checkpoint_is_refused(project, torch, content, message):
    torch.save(content, project.folder / "weights.pt")
    with pytest.raises(PlanforgeError, match=message):
        use(project, "Net", "weights.pt").build(["compose", "export"])
