"""What a release says about itself, what it keeps to itself, and who vouches for it."""

import base64
import dataclasses
import json
import re
import shutil

import jsonschema
import numpy as np
import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key

import planforge
from planforge.cli.verifying import verify_and_tell
from planforge.errors import PlanforgeError
from planforge.io import digests
from planforge.release import signing
from planforge.release.redaction import Redactor, portable_command
from planforge.runtime import recorded_sample
from planforge.runtime.manifest import Manifest
from planforge.runtime.verify import verify
from support import faulty, graphs
from support.manifests import schema
from support.projects import Project, command

SECRET = "hunter2-token"
LOADER = """
import numpy as np

def rows(path, token):
    yield from ({"x": x[None]} for x in np.load(path)["x"])
"""


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    command(folder, "planforge", "keygen", "ours")
    signing.generate_key(folder / "theirs")
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory, keys):
    """Signed, by a backend that compiles, from files outside the project, after a crash."""
    outside = tmp_path_factory.mktemp("outside") / "my files"
    outside.mkdir()
    np.savez(outside / "data.npz", x=graphs.normal(60, 16))
    rules = [{"when": {"spinning": "off"}, "build": "segfault"}]
    rules += [{"when": {"replay": "on"}, "latency": 0.5}]
    python = faulty.interpreter(outside / "worker", rules, driver="580", compiles=True)
    project = Project(
        tmp_path_factory.mktemp("signed") / "a project",
        data=outside / "data.npz",
        overrides=["tune.budget.trials=4"],
    )
    project.write("mine.py", LOADER)
    project.write(
        "conf/space/quick.yaml", {"knobs": {"spinning": ["on", "off"], "replay": ["off", "on"]}}
    )
    project.set(
        {
            "backend.python": python,
            "data.path": str(outside / "data.npz"),
            "data.loader": "mine:rows",
            "data.loader_args.token": SECRET,
            "release.signing_key_env": "RELEASE_KEY",
            "release.public_key": str(keys / "ours.pub"),
        }
    )
    for arguments in (["init"], ["add", "conf"], ["commit", "-m", "Start"]):
        command(project.folder, "git", *arguments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RELEASE_KEY", (keys / "ours").read_text())
        return project.build()


@pytest.fixture
def release(built, tmp_path):
    return shutil.copytree(built.release, tmp_path / "release")


def test_the_manifest_fits_its_schema(built):
    jsonschema.validate(built.manifest, schema())
    assert set(schema()["properties"]) == {field.name for field in dataclasses.fields(Manifest)}
    optional = {"plain", "next_steps", "packing", "serving", "workarounds"}
    assert set(schema()["properties"]) - set(schema()["required"]) == optional
    for wrong in ({"files": {"../x": "0" * 64}}, {"gates": []}, {"latency_ms": {"tuned": 1}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(built.manifest | wrong, schema())


def test_the_manifest_binds_the_engine_to_what_made_it(built):
    manifest, made = built.manifest, built.manifest["provenance"]
    assert made["engine"]["sha256"] == digests.of_file(built.release / "model.onnx")
    assert made["model"]["source"]["sha256"] == digests.of_file(built.folder / "model.onnx")
    assert made["calibration"]["sha256"] == digests.of_folder(
        built.folder / "build/main/calibration"
    )
    assert sum(made[name]["samples"] for name in ("calibration", "selection", "acceptance")) == 60
    assert made["config"]["sha256"] == digests.of_value(made["config"]["settings"])
    assert made["config"]["settings"]["tune"]["budget"]["trials"] == 4
    assert made["git_commit"] == command(built.folder, "git", "rev-parse", "HEAD").stdout.strip()
    assert made["git_dirty"] is False
    assert manifest["backend"]["versions"]["driver"] == "580"
    assert manifest["changes"] == manifest["runtime_knobs"] == {"replay": "on"}


def test_plugins_and_the_timing_cache_are_bound_too(built, tmp_path):
    project = built.copy(tmp_path / "copy")
    project.set({"release.signing_key_env": None, "release.public_key": None})
    finalists, verdict = (project.folder / "build/main" / n for n in ("finalists", "verdict.json"))
    # What TensorRT leaves there, which no backend on a CPU does.
    winner = json.loads(verdict.read_text())["winner"]
    (finalists / winner["extras"] / "timing.cache").write_bytes(b"tactics")
    (finalists / "plugins").mkdir()
    (finalists / "plugins/libop.so").write_bytes(b"code")
    project.edit(
        "build/main/finalists/shortlist.json", '"plugins": []', '"plugins": ["plugins/libop.so"]'
    )
    written = json.dumps("trtexec '--staticPlugins=/opt/my plugins/libop.so'")
    project.edit("build/main/verdict.json", '"command": null', f'"command": {written}')
    made = project.build(["compose", "serialize"]).manifest["provenance"]
    assert made["timing_cache"] == digests.of_file(project.release / "timing.cache")
    assert made["plugins"] == {"plugins/libop.so": digests.of_file(finalists / "plugins/libop.so")}
    assert made["command"] == "trtexec --staticPlugins=releases/main/plugins/libop.so"
    jsonschema.validate(project.manifest, schema())


def test_no_path_secret_or_sample_is_in_a_release(built, keys, tmp_path_factory):
    [crash, *_] = [trial["message"] for trial in built.trials if trial["status"] == "crashed"]
    assert re.search(r'File "/', crash)
    rows = [row.tobytes() for row in graphs.normal(60, 16)]
    for file in built.release.iterdir():
        content = file.read_bytes()
        for private in (SECRET, str(tmp_path_factory.getbasetemp()), "my files", "site-packages"):
            assert private.encode() not in content, file.name
        assert not any(row in content for row in rows)
        if file.suffix in (".json", ".jsonl", ".html") and file.name != "signature.json":
            assert not re.search(r"""([\s"'=]|&#34;)/\w+/""", content.decode()), file.name
    assert "SIGSEGV" in (built.release / "trials.jsonl").read_text()
    key = (keys / "ours").read_bytes().splitlines()[1]
    assert not any(key in f.read_bytes() for f in built.folder.rglob("*") if f.is_file())


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("cannot open /home/me/a project/build/x.onnx", "cannot open build/x.onnx"),
        ("at /onnxruntime_src/core/graph.cc:12 (/usr/lib/libx.so.8)", "at graph.cc:12 (libx.so.8)"),
        ("node /encoder/layer.0/MatMul, or /var/Add", "node /encoder/layer.0/MatMul, or /var/Add"),
        ("s3://me:password@bucket/a/b and x/y/z", "s3://bucket/a/b and x/y/z"),
    ],
)
def test_messages_lose_their_paths_but_keep_names(text, redacted):
    assert Redactor(["/home/me/a project"], {"/var/Add"})(text) == redacted


def test_a_command_keeps_its_other_words():
    words = "trtexec --onnx=build/g/model.onnx '--minShapes=x y:1x3'"
    assert portable_command(words, ["releases/main/plugins/a.so"]) == words


def test_verify_runs_the_synthetic_input(built, keys):
    arguments = ("verify", built.release, "--key", keys / "ours.pub", "--run")
    assert "identical to those recorded" in command(keys, "planforge", *arguments).stdout
    feed, outputs = recorded_sample.read(built.release)
    assert feed["x"].shape == (1, 16)
    np.testing.assert_allclose(outputs["y"], graphs.run(graphs.mlp(), feed)["y"], atol=1e-5)


@pytest.mark.parametrize("factor", [1.05, np.nan])
def test_verify_fails_where_the_engine_computes_something_else(release, monkeypatch, factor):
    run = planforge.Engine.run
    monkeypatch.setattr(planforge.Engine, "run", lambda *a: {"y": run(*a)["y"] * factor})
    with pytest.raises(PlanforgeError, match="output 'y' differs"):
        verify_and_tell(release, None, True, 0)


def test_an_engine_that_refuses_synthetic_input_is_still_released(tmp_path):
    model = graphs.model(
        "g (int64[N,4] ids) => (float[N,4,8] y) { i = Sub(ids, first)\n y = Gather(table, i) }",
        first=1000,
        table=graphs.normal(10, 8),
    )
    ids = np.random.default_rng(0).integers(1000, 1010, (60, 4))
    project = Project(tmp_path, model, {"ids": ids}, ["tune.budget.trials=1"]).build()
    assert recorded_sample.read(project.release) == ({}, {})
    with pytest.raises(PlanforgeError, match="intact and loads, but holds no input"):
        verify_and_tell(project.release, None, True, 0)


def test_the_signature_is_an_in_toto_statement_in_a_dsse_envelope(release, keys):
    envelope = json.loads((release / "signature.json").read_text())
    payload, [signature] = base64.b64decode(envelope["payload"]), envelope["signatures"]
    assert envelope["payloadType"] == "application/vnd.in-toto+json"
    signed = (
        b"DSSEv1 28 application/vnd.in-toto+json " + str(len(payload)).encode() + b" " + payload
    )
    public = load_pem_public_key((keys / "ours.pub").read_bytes())
    public.verify(base64.b64decode(signature["sig"]), signed)
    statement, files = json.loads(payload), digests.of_each_file(release)
    del files["signature.json"]
    assert statement["_type"] == "https://in-toto.io/Statement/v1"
    assert {s["name"]: s["digest"]["sha256"] for s in statement["subject"]} == files


def swap_engine(release):
    """With the manifest mended to match, so that only the signature can tell."""
    before = digests.of_file(release / "model.onnx")
    (release / "model.onnx").write_bytes(graphs.mlp(seed=1).SerializeToString())
    text = (release / "manifest.json").read_text()
    (release / "manifest.json").write_text(
        text.replace(before, digests.of_file(release / "model.onnx"))
    )


def swap_statement(release):
    envelope, before = release / "signature.json", digests.of_file(release / "manifest.json")
    swap_engine(release)
    content = json.loads(envelope.read_text())
    payload = base64.b64decode(content["payload"]).decode()
    payload = payload.replace(before, digests.of_file(release / "manifest.json"))
    envelope.write_text(
        json.dumps(content | {"payload": base64.b64encode(payload.encode()).decode()})
    )


@pytest.mark.parametrize(
    ("damage", "key", "message"),
    [
        (swap_engine, "ours.pub", "has changed since the release was signed"),
        (swap_engine, None, "has changed since the release was signed"),
        (swap_statement, "ours.pub", "no valid signature"),
        (lambda r: (r / "model.onnx").write_bytes(b"x"), "ours.pub", "model.onnx has changed"),
        (lambda r: (r / "signature.json").unlink(), "ours.pub", "is not signed"),
        (lambda r: (r / "signature.json").write_text("[]"), None, "damaged"),
        (lambda r: None, "theirs.pub", "no valid signature"),
        (lambda r: None, "ours", "not an Ed25519 public key"),
        (lambda r: None, "absent.pub", "cannot be read"),
    ],
)
def test_nothing_is_deserialized_without_a_good_signature(
    release, keys, monkeypatch, damage, key, message
):
    damage(release)
    monkeypatch.setattr("planforge.runtime.engine.open_backend", pytest.fail)
    with pytest.raises(PlanforgeError, match=message):
        planforge.load(release, key=key and keys / key)


def test_a_second_signer_adds_to_the_first(release, keys):
    command(keys, "planforge", "sign", release, "--key", "theirs")
    assert verify(release, keys / "ours.pub") == verify(release, keys / "theirs.pub")
    (release / "extra.so").touch()
    with pytest.raises(PlanforgeError, match="not in the manifest"):
        signing.sign(release, signing.read_private_key(keys / "ours"))


def test_a_key_is_private_and_never_overwritten(keys):
    assert (keys / "ours").stat().st_mode & 0o077 == 0
    with pytest.raises(PlanforgeError, match="never overwritten"):
        signing.generate_key(keys / "ours")
    with pytest.raises(PlanforgeError, match=r"not KEY\.pub"):
        signing.read_private_key(keys / "ours.pub")


@pytest.mark.parametrize(
    ("value", "message"),
    [("", "is not set"), ("theirs", "not the private half"), (SECRET, "neither a key nor")],
)
def test_the_pipeline_writes_nothing_without_its_key(built, keys, monkeypatch, value, message):
    before = digests.of_folder(built.release)
    monkeypatch.setenv("RELEASE_KEY", str(keys / value) if value == "theirs" else value)
    with pytest.raises(PlanforgeError, match=message) as raised:
        built.build(["serialize"])
    assert SECRET not in str(raised.value)
    assert digests.of_folder(built.release) == before


def test_a_clone_without_the_key_has_nothing_to_rerun(built):
    before = digests.of_folder(built.folder / "build/_config")
    assert digests.of_folder(built.build(["compose"]).folder / "build/_config") == before
