import pytest

from planforge.errors import PlanforgeError
from planforge.project.commands import dvc_repro
from support import runtimes
from support.projects import command


def test_init_adds_to_a_repository_without_overwriting(tmp_path):
    command(tmp_path, "git", "init", "--quiet")
    (tmp_path / "conf/tune").mkdir(parents=True)
    (tmp_path / "conf/tune/default.yaml").write_text("seed: 7\n")
    (tmp_path / ".gitignore").write_text("*.log")
    output = command(tmp_path, "planforge", "init", ".", "backend=ort_cpu").stdout
    assert "kept your conf/tune/default.yaml" in output
    assert (tmp_path / "conf/tune/default.yaml").read_text() == "seed: 7\n"
    assert (tmp_path / ".gitignore").read_text().startswith("*.log\n/build/\n")
    assert (tmp_path / "examples/sentences.txt").exists()


@pytest.mark.parametrize(
    ("existing", "arguments", "message"),
    [
        ("params.yaml", [], "subfolder"),
        ("notes.txt", ["tune.budget.trails=3"], "did you mean trials"),
        ("notes.txt", ["precision=fp16,int8"], "sweep"),
        ("notes.txt", ["--model", "notes.txt"], "not an ONNX model"),
        ("notes.txt", ["--model", "absent.onnx"], "does not exist"),
    ],
)
@pytest.mark.extended
def test_a_failed_init_writes_nothing(tmp_path, existing, arguments, message):
    (tmp_path / existing).write_text("learning_rate: 0.1\n")
    done = command(tmp_path, "planforge", "init", ".", *arguments, check=False)
    assert done.returncode
    assert message in done.stdout
    assert "Traceback" not in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == [existing]


def test_build_says_where_an_override_belongs():
    with pytest.raises(PlanforgeError, match=r"such as precision=int8.*params\.yaml"):
        dvc_repro(["--jobs=1", "precision=int8"])


@pytest.mark.extended
def test_doctor_says_why_a_backend_is_unusable(tmp_path):
    output = command(tmp_path, "planforge", "doctor", CUDA_VISIBLE_DEVICES="").stdout
    lines = {line.split()[0]: line for line in output.splitlines() if line[:1].strip()}
    assert {"driver", "CUDA", "cuDNN"} <= set(lines)
    assert runtimes.require("ort_cpu").platform.versions["runtime"] in lines["ort_cpu"]
    assert "unusable: no NVIDIA GPU" in lines["ort_cuda"]


@pytest.mark.extended
def test_a_named_backend_never_falls_back(tmp_path):
    command(tmp_path, "planforge", "init", ".", "backend=ort_cuda")
    done = command(tmp_path, "planforge", "build", check=False, CUDA_VISIBLE_DEVICES="")
    assert done.returncode
    assert "backend = 'ort_cuda': no NVIDIA GPU" in done.stdout
    assert not (tmp_path / "releases").exists()
