"""`samples_per_second`, from `init` to the release. See `faulty` for the simulated timings."""

import json
import re
import shutil

import jsonschema
import pytest

from planforge.errors import PlanforgeError
from planforge.runtime.manifest import parse_manifest
from support import encoders, faulty
from support.manifests import schema
from support.projects import Project, command

TO_TUNE = ["compose", "export", "prepare", "calibrate", "tune"]
SERVING = ["tune=serving", "tune.limits.p99_ms=15"]
FASTER = [{"when": {"spinning": "off"}, "latency": 0.9}]


def served(record):
    return record["batch"], record["streams"], round(record["samples_per_second"])


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    return faulty.tuned(folder, FASTER, {"spinning": ["on", "off"]}, SERVING).build(TO_TUNE)


@pytest.fixture
def project(tuned, tmp_path):
    """Its worker is the module's, and starts each test with the usual rules."""
    faulty.interpreter(tuned.folder.parent / "worker", FASTER)
    copy = tuned.copy(tmp_path / "project")
    copy.worker = tuned.folder.parent / "worker"
    return copy


def test_the_best_point_within_the_limit_ships_beside_the_baselines_own(project, capsys):
    manifest = project.build(["validate", "serialize"]).manifest
    serving = manifest["serving"]
    assert manifest["changes"] == {"spinning": "off"}
    assert (served(serving), served(serving["plain"])) == ((16, 2, 2667), (16, 2, 2400))
    assert serving["p99_ms"] == pytest.approx(12)
    assert manifest["samples_per_second"] == pytest.approx(serving["samples_per_second"])
    assert manifest["format_version"] == 1
    jsonschema.validate(manifest, schema())
    assert parse_manifest(json.dumps(manifest).encode(), project.release).serving.streams == 2
    gated = {(gate["check"], gate["on"]) for gate in manifest["gates"]}
    assert {("row_leak", "batch 16"), ("overlap", "batch 16 on 2 streams")} <= gated
    summary, report = capsys.readouterr().out, (project.release / "report.html").read_text()
    for text in (summary, report):
        assert "2,667 samples/s at batch 16 on 2 streams, p99 12 ms" in text
        assert "2,400 samples/s at batch 16 on 2 streams, p99 13.3 ms" in text
    assert "1.11x over the default route" in summary
    chart = report.partition('aria-label="Throughput against p99"')[2].partition("</svg>")[0]
    assert chart.count("<circle") == len(serving["points"]) + len(serving["plain_points"])


def test_without_time_to_spare_the_finalists_are_timed_at_their_own_points_only(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("planforge.tuning.clock.Clock.until_the_end", 0)
    rules = [{"large_batches_alone": 4}, FASTER[0] | {"large_batches_alone": 1 / 4}]
    project = faulty.tuned(tmp_path, rules, {"spinning": ["on", "off"]}, SERVING).build()
    assert project.manifest["serving"]["plain"]["batch"] == 2


def test_noise_in_the_baselines_search_is_no_speed_up(tmp_path):
    rules = [{"large_batches_alone": 4}, FASTER[0] | {"large_batches_alone": 1 / 4}]
    project = faulty.tuned(tmp_path, rules, {"spinning": ["on", "off"]}, SERVING).build()
    assert project.trials[0]["serving"]["batch"] == 2
    serving = project.manifest["serving"]
    assert (served(serving), served(serving["plain"])) == ((16, 2, 2667), (16, 2, 2400))
    assert project.manifest["plain"]["speedup"]["value"] == pytest.approx(1 / 0.9)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({"output": "wrong_at_16"}, "on batch 16 is"), ({"shares_outputs": True}, "on 2 streams")],
)
def test_an_engine_that_is_wrong_only_as_it_is_served_is_not_released(project, fault, cause):
    faulty.interpreter(project.worker, [*FASTER, fault])
    with pytest.raises(PlanforgeError, match=f"no finalist passed.*{cause}"):
        project.build(["validate"])


def test_validation_times_the_point_again(project, capsys):
    faulty.interpreter(project.worker, [*FASTER, {"latency": 1.5}])
    manifest = project.build(["validate", "serialize"]).manifest
    assert "p99 at batch 16 on 2 streams is 18 ms" in capsys.readouterr().out
    assert served(manifest["serving"]) == (12, 2, 1667)
    assert manifest["serving"]["p99_ms"] == pytest.approx(14.4)
    assert manifest["samples_per_second"] == pytest.approx(1667, abs=1)
    faulty.interpreter(project.worker, [{"latency": 10}])
    with pytest.raises(PlanforgeError, match=r"(?s)p99_ms is 15.*raise the limit"):
        project.build(["validate"])


def test_diff_compares_what_two_releases_serve(project, tmp_path):
    """One engine, served at two batch sizes. A call at `opt` takes both the same time."""
    shutil.copytree(project.build(["validate", "serialize"]).release, tmp_path / "earlier")
    project.set({"tune.limits.p99_ms": 8})
    project.build(["compose", "tune", "validate", "serialize"])
    diff, python = ("planforge", "diff", "earlier", project.release), project.worker / "python"
    for more in ((), ("--retime", "--python-a", python, "--python-b", python)):
        done = command(tmp_path, *diff, *more, check=False)
        assert re.search(r"samples a second, .* 2,667 +2,222", done.stdout)
    assert (done.returncode, "20.0% slower" in done.stdout) == (1, True)


def test_a_new_limit_times_again_and_builds_nothing(project):
    def count(kind):
        return len(faulty.events(project.worker, kind))

    project.build(["compose", "tune"])  # the cache may be a fresh one
    builds = count("build")
    assert [trial["serving"]["batch"] for trial in project.trials] == [16, 16]
    project.set({"tune.limits.p99_ms": 8})
    project.build(["compose", "tune"])
    assert sorted(served(trial["serving"])[:2] for trial in project.trials) == [(8, 2), (8, 2)]
    assert count("build") == builds
    project.set({"tune.limits.p99_ms": 1})
    with pytest.raises(
        PlanforgeError, match=r"p99_ms is 1, but .* 2.25 ms, at batch 1 on 1 stream"
    ):
        project.build(["compose", "tune"])


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["tune.limits.p99_ms=5"], "the objective is median"),
        (["tune=serving", "tune.limits.latency_ms=5"], "use tune.limits.p99_ms"),
        (["tune=serving", "tune.limits.p99_ms=0"], "not positive"),
        (["tune=serving", "tune.objective.mix=[{dims: {N: 2}}]"], "tune.objective.mix"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(tmp_path, overrides, cause):
    with pytest.raises(PlanforgeError, match=cause):
        Project(tmp_path, overrides=overrides)


def test_init_proposes_large_batches_for_a_gpu(tmp_path):
    Project(tmp_path, overrides=["tune=serving", "backend=tensorrt"])
    assert "{min: 1, opt: 256, max: 256}" in (tmp_path / "conf/profile/own.yaml").read_text()


@pytest.mark.extended
def test_a_packed_text_model_is_served_from_the_host_and_replayed(tmp_path):
    """Nothing is simulated here, and the worker is a process."""
    overrides = ["tune=serving", "tune.objective.inputs=host", "tune.limits.p99_ms=2000"]
    overrides.append("space.knobs.pack_tokens=on")
    project = Project(tmp_path, encoders.encoder(), encoders.texts(80, 24), overrides, True)
    project.repro()
    serving = project.manifest["serving"]
    assert (serving["inputs"], project.manifest["format_version"]) == ("host", 2)
    assert {1, 2} <= {point["streams"] for point in serving["points"]}
    assert project.repro() == []
    shutil.copytree(project.release, tmp_path / "earlier")
    project.set({"tune.search": "replay", "tune.from": "earlier"})
    project.build(["compose", "tune", "validate", "serialize"])
    assert project.manifest["serving"]["plain"] is None
    assert "Throughput against p99" in (project.release / "report.html").read_text()
