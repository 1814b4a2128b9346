"""The manifest's JSON Schema."""

import json
from importlib import resources


def schema():
    """The shipped schema, made to refuse the fields that it does not describe."""

    def close(node):
        return {**node, "additionalProperties": False} if "properties" in node else node

    text = (resources.files("planforge.runtime") / "manifest.schema.json").read_text()
    return json.loads(text, object_hook=close)
