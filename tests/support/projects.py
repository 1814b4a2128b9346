"""Scratch projects. `build` runs the stages in this process; `dvc` runs the real thing."""

import contextlib
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import onnx
import yaml

from planforge.config.overrides import parse_overrides
from planforge.project.init import Init
from planforge.project.workspace import Workspace
from planforge_stages.__main__ import STAGES
from support import graphs

QUICK = ("tune.timing.seconds=0.01", "tune.timing.warmup_seconds=0")
ENVIRONMENT = {
    **os.environ,
    "PATH": os.pathsep.join((sysconfig.get_path("scripts"), os.environ["PATH"])),
    "DVC_NO_ANALYTICS": "1",
    **{f"GIT_{who}_NAME": "test" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "test@example.invalid" for who in ("AUTHOR", "COMMITTER")},
}


def command(folder, *arguments, check=True, **environment):
    done = subprocess.run(
        [str(a) for a in arguments],
        cwd=folder,
        env=ENVIRONMENT | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert not check or done.returncode == 0, done.stdout
    return done


class _WithoutGit(Init):
    def _track(self, written):
        pass


class Project:
    def __init__(self, folder, model=None, data=None, overrides=(), with_dvc=False):
        """`model` is a proto, a path or a name; `data` is arrays, a path, or False for none."""
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        if not isinstance(model, (Path, str)):
            onnx.save(model or graphs.mlp(), folder / "model.onnx")
            model = folder / "model.onnx"
        if data is not False and not isinstance(data, Path):
            np.savez(folder / "data.npz", **(data or {"x": graphs.normal(60, 16)}))
            data = folder / "data.npz"
        overrides = (
            "backend=ort_cpu",
            "precision=fp32",
            "tune.budget.trials=2",
            "gate.min_samples=1",  # the tests' sets are small
            *QUICK,
            *overrides,
        )
        if with_dvc:
            command(folder, "planforge", "init", ".", "--model", model, "--data", data, *overrides)
        else:
            _WithoutGit(folder, model, data or None, parse_overrides(overrides), print).run()

    @classmethod
    def at(cls, folder):
        """A project that exists already."""
        project = object.__new__(cls)
        project.folder = folder
        return project

    def copy(self, folder):
        return Project.at(shutil.copytree(self.folder, folder))

    def build(self, stages=STAGES, target="main"):
        with contextlib.chdir(self.folder):
            for stage in stages:
                names = {"compose": [], "export": ["main"], "prepare": ["main"]}.get(
                    stage, [target]
                )
                importlib.import_module(f"planforge_stages.{stage}").run(Workspace(), *names)
        return self

    def dvc(self, *arguments, **options):
        return command(self.folder, sys.executable, "-m", "dvc", *arguments, **options)

    def repro(self, *arguments, **environment):
        """The stages that really ran, other than compose."""
        output = self.dvc("repro", *arguments, **environment).stdout
        return re.findall(r"Running stage '(\w+@[\w-]+)'", output)

    def read(self, name):
        return yaml.safe_load((self.folder / name).read_text())

    def write(self, name, content):
        text = content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False)
        (self.folder / name).write_text(text)

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def params(self, **changes):
        self.write("params.yaml", self.read("params.yaml") | changes)

    def set(self, values):
        self.params(set=self.read("params.yaml")["set"] | values)

    @property
    def release(self):
        return self.folder / "releases" / "main"

    @property
    def manifest(self):
        return json.loads((self.release / "manifest.json").read_text())

    @property
    def trials(self):
        lines = (self.folder / "build" / "main" / "trials.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]
