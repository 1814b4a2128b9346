"""The Ray actor: it starts a worker on its node and passes bytes to and from it.

It is sent to the node by value, so it imports nothing of planforge.
"""

import contextlib
import os
import select
import subprocess
import sys
import tempfile

_MOST = 16 << 20
_LARGE = 32 << 10  # after so many bytes, more are probably on their way


class Relay:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115

    def start(self, python: str | None, arguments: list[str]) -> str:
        """Returns what went wrong, if anything."""
        if self._process:
            self._process.kill()
            with contextlib.suppress(BrokenPipeError), self._process:
                pass
        pipe, command = subprocess.PIPE, [python or sys.executable, *arguments]
        try:
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log)
        except OSError as error:
            return str(error)
        return ""

    def exchange(self, sent: bytes) -> tuple[bytes, bytes]:
        """The next part of the reply, empty if the worker has ended, and what it has logged."""
        process = self._process
        assert process and process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(sent)
            process.stdin.flush()
        source = process.stdout.fileno()
        reply = bytearray(os.read(source, _MOST))
        while _LARGE <= len(reply) < _MOST and select.select([source], [], [], 0.002)[0]:
            if not (more := os.read(source, _MOST)):
                break
            reply += more
        self._log.seek(0)
        logged = self._log.read()
        self._log.truncate(0)
        return bytes(reply), logged

    def end(self) -> int:
        assert self._process
        self._process.kill()
        return self._process.wait()
