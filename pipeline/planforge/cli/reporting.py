"""How a command or a stage ends when something goes wrong."""

import sys
from collections.abc import Callable

from planforge.errors import PlanforgeError


def run_and_exit(action: Callable[[], object]) -> None:
    try:
        action()
    except PlanforgeError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error}. Mend that and run the command again.")
    except KeyboardInterrupt:
        sys.exit(130)
