"""Long steps show how far they are: in place on a terminal, and as lines in a log."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

_T = TypeVar("_T")
QUIET_SECONDS = 3.0  # a step that is over by then is never shown
_LOG_SECONDS = 15.0


@dataclass(eq=False)
class Step:
    title: str
    total: int | None = None
    expected_seconds: float | None = None  # for a step that has no parts to count
    done: int = 0
    start: float = field(default_factory=time.monotonic)
    afterwards: str = ""  # what is expected to follow it

    def __str__(self) -> str:
        spent, expected = time.monotonic() - self.start, self.expected_seconds
        parts = (
            [f"{self.done} of {self.total}"] if self.total else [f"{self.done}"] * bool(self.done)
        )
        if self.total and self.done:
            expected = spent * self.total / self.done
        parts.append(f"{spent:.0f} s so far")
        if expected:
            left = expected - spent
            parts.append(f"about {left:.0f} s left" if left >= 0 else "longer than expected")
        return f"{self.title}: {', '.join(filter(None, [*parts, self.afterwards]))}"


_open: list[Step] = []


@contextlib.contextmanager
def step(title: str, total: int | None = None, seconds: float | None = None) -> Iterator[Step]:
    """Of steps within steps, the innermost is shown."""
    own, over = Step(title, total, seconds), threading.Event()
    shower = None if _open else threading.Thread(target=_show, args=(own, over), daemon=True)
    _open.append(own)
    if shower:
        shower.start()
    try:
        yield own
    finally:
        _open.remove(own)
        over.set()
        if shower:
            shower.join()


def track(
    items: Iterable[_T],
    title: str,
    total: int | None = None,
    size: Callable[[_T], int] = lambda _: 1,
) -> Generator[_T, None, None]:
    with step(title, total) as own:
        for item in items:
            yield item
            own.done += size(item)


def _show(outermost: Step, over: threading.Event) -> None:
    def text() -> str:
        return str([outermost, *_open][-1])

    if over.wait(QUIET_SECONDS):
        return
    if sys.stdout.isatty():
        from rich.live import Live
        from rich.text import Text

        # Redrawing more often would take CPU time from an engine that is being timed.
        with Live(get_renderable=lambda: Text(text()), refresh_per_second=1, transient=True):
            over.wait()
        return
    print(f"    {text()}", flush=True)
    while not over.wait(_LOG_SECONDS):
        print(f"    {text()}", flush=True)
