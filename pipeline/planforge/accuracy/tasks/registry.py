"""The tasks that this package's modules declare."""

from planforge import discovery
from planforge.accuracy.score import Task

TASKS: dict[str, type[Task]] = {
    task.metric: task for task in discovery.defined_in("planforge.accuracy.tasks", Task)
}
