"""Running the stages in a process that is killed part of the way through."""

import multiprocessing
import os
import signal
import sys
import threading
import time

import psutil

_CHANGES = ("os.rename", "os.link", "os.remove", "os.rmdir", "os.mkdir", "shutil.copyfile")
STAGES = ("tune", "validate", "serialize")
_CONTEXT = multiprocessing.get_context("forkserver")  # so that each run need not import anew
_CONTEXT.set_forkserver_preload([f"planforge_stages.{stage}" for stage in STAGES])


def run(project, after=None, delay=0.0):
    """SIGKILLs the run `delay` seconds after its `after`th write to the disk.

    Counting writes makes a seed mean the same on a slow machine. Returns whether the run was
    killed, and how many writes it made.
    """
    writes = _CONTEXT.RawValue("i", 0)
    process = _CONTEXT.Process(target=_build, args=(project, after, delay, writes))
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0, writes.value


def _build(project, after, delay, writes):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def count(event, arguments):
        if event in _CHANGES or (event == "open" and arguments[2] & os.O_WRONLY):
            writes.value += 1
            if writes.value == after:
                threading.Timer(delay, die).start() if delay else die()

    sys.addaudithook(count)
    project.build(STAGES)


def eventually(condition, seconds=60):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)
    return result


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
