"""Ctrl-C while a command is still importing its libraries."""

import sys

import pytest

from support.projects import command

SCRIPT = """
import signal, sys

class Interrupter:
    def find_spec(self, name, path=None, target=None):
        if name == "numpy":
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise {error}

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
from {module} import main
main()
"""


@pytest.mark.parametrize("error", ["", "ImportError('as extension modules report it')"])
@pytest.mark.parametrize(
    ("module", "arguments"),
    [("planforge_stages.__main__", ["tune", "main"]), ("planforge.cli.launcher", ["verify", "."])],
)
def test_it_ends_without_a_word(tmp_path, module, arguments, error):
    script = SCRIPT.format(module=module, error=error)
    done = command(tmp_path, sys.executable, "-c", script, *arguments, check=False)
    assert (done.returncode, done.stdout.strip()) == (130, "")
