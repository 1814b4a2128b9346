"""TensorRT's real Python bindings, made importable without its gigabytes of libraries."""

import re
import subprocess
import sys

from support import programs


def _output(*command, **options):
    return subprocess.run(command, check=True, text=True, capture_output=True, **options).stdout


def install(requirement, folder, python=sys.executable):
    """Returns the environment under which `import tensorrt` works. Every object is then null."""
    pip = (python, "-m", "pip", "install", "--no-deps", "--only-binary=:all:")
    _output(*pip, "--target", folder, requirement)
    module = folder / "tensorrt_bindings" / "tensorrt.so"
    # Python's symbols come from the interpreter, and the system's carry a version.
    wanted = re.findall(r"(?m) U (?!_?Py)(\w+)$", _output(programs.require("nm"), "-Du", module))
    source = "".join(f"void *{symbol}() {{ return 0; }}\n" for symbol in wanted)
    headers = _output(programs.require("readelf"), "-d", module)
    for name in re.findall(r"\[(lib(?:nv|cu)\S+)\]", headers):
        compiler = (programs.require("cc"), "-shared", "-fPIC", "-xc", "-")
        _output(*compiler, "-o", folder / name, input=source)
    (folder / "tensorrt.py").write_text(
        "from tensorrt_bindings import *\nfrom tensorrt_bindings import __version__\n"
    )
    return {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": str(folder)}
