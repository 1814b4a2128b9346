"""The manifest's JSON Schema, and manifests that no build here could write."""

import json
from importlib import resources

from planforge.backends.protocol import Platform
from planforge.io import digests, records
from planforge.release.describing import engine_dtypes
from planforge.runtime.verify import verify
from planforge.shapes.signature import Signature


def schema():
    """The shipped schema, made to refuse the fields that it does not describe."""

    def close(node):
        return {**node, "additionalProperties": False} if "properties" in node else node

    text = (resources.files("planforge.runtime") / "manifest.schema.json").read_text()
    return json.loads(text, object_hook=close)


def relabel(release, backend, version="10.3.0", options=None, **changes):
    """Makes it the release of a GPU backend. Nothing here deserializes a plan."""
    found = verify(release)
    if backend.startswith("tensorrt") and "model.onnx" in found.files:
        (release / "model.onnx").rename(release / "model.plan")
    manifest, platform = records.plain(found), Platform(backend, {"runtime": version}, "GPU")
    (release / "manifest.json").unlink()
    manifest["backend"] |= {
        "name": backend,
        "versions": platform.versions,
        "options": options or {},
    }
    manifest["engine_dtypes"] = engine_dtypes(platform, Signature(found.inputs, found.outputs))
    manifest |= {"files": digests.of_each_file(release), "route": {}, **changes}
    (release / "manifest.json").write_text(json.dumps(manifest))
    return release


def tuned(batch, streams, p99_ms=1.0, **more):
    """A manifest's `serving`."""
    return {"batch": batch, "streams": streams, "samples_per_second": 1, "p99_ms": p99_ms, **more}
