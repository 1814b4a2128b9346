"""How a command or a stage ends when something goes wrong."""

import signal
import sys
from collections.abc import Callable

from planforge.errors import PlanforgeError


def run_and_exit(action: Callable[[], object]) -> None:
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    try:
        action()
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if interrupted:  # a library that is being imported turns Ctrl-C into an error of its own
            sys.exit(130)
        if isinstance(error, PlanforgeError):
            sys.exit(f"error: {error}")
        if isinstance(error, OSError):
            sys.exit(f"error: {error}. Mend that and run the command again.")
        raise
