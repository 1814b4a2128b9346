"""What each GPU extra would install. Nothing is installed."""

import re
from pathlib import Path

import pytest
import tomllib

from support import programs
from support.projects import ENVIRONMENT, command

pytestmark = pytest.mark.extended
PROJECT = Path(__file__).parents[2] / "pyproject.toml"
EXTRAS = tomllib.loads(PROJECT.read_text())["project"]["optional-dependencies"]
FOR_GPUS = [name for name in EXTRAS if re.search(r"-cu1\d$|^(tensorrt|rtx|cuda)$", name)]
# NVIDIA and Microsoft publish these for x86-64 only. On JetPack 6, `system-cu12` serves.
NOT_ON_ARM = ("tensorrt-cu12", "rtx-cu12", "ort-cu12")


@pytest.mark.parametrize(
    ("extra", "machine"),
    [
        *((extra, "x86_64") for extra in FOR_GPUS),
        *((extra, "aarch64") for extra in FOR_GPUS if extra not in NOT_ON_ARM),
    ],
)
def test_an_extra_resolves_to_one_runtime_of_one_cuda(extra, machine, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", ENVIRONMENT["PATH"])
    options = ("--python-version", "3.11", "--python-platform", f"{machine}-manylinux_2_35")
    options += ("--system-certs", "--no-header", "--no-annotate", "--extra", extra)
    output = command(tmp_path, programs.require("uv"), "pip", "compile", PROJECT, *options).stdout
    chosen = dict(re.findall(r"(?m)^(\S+)==(\S+)$", output))
    cuda = "12" if extra.endswith("12") else "13"
    assert {name for name in chosen if name.startswith("onnxruntime")} == {"onnxruntime-gpu"}
    assert chosen["cuda-bindings"].startswith(cuda)
    assert set(re.findall(r"-cu(\d+)", " ".join(chosen))) <= {cuda}
    assert any("tensorrt" in name for name in chosen) == extra.startswith(("tensorrt", "rtx"))
