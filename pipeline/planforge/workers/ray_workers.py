"""Workers on the nodes of a Ray cluster. Ray places them and carries their pipes, nothing more."""

import contextlib
import importlib
import io
import logging
import os
import threading
from collections.abc import Iterator
from typing import IO, Any

from planforge.backends.protocol import Platform, Unavailable
from planforge.errors import ConfigError, PlanforgeError
from planforge.workers import platform_diff, ray_relay, tiny_graph
from planforge.workers.client import NodeLost, Process
from planforge.workers.remote import STARTER, RemoteWorker


class _Node:
    """One actor. It is placed when it is first called, and waits there for a free GPU."""

    def __init__(self, ray: Any, facts: dict[str, Any], gpus: int) -> None:
        self.name = f"node {facts['NodeManagerAddress']} ({facts['NodeID'][:8]})"
        self._ray = ray
        place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        self._actor = (
            ray.remote(ray_relay.Relay)
            .options(
                num_cpus=1 - gpus,
                num_gpus=gpus,
                max_concurrency=2,  # `end` must get past an `exchange` that hangs
                scheduling_strategy=place(facts["NodeID"], soft=False),
            )
            .remote()
        )

    def call(self, method: str, *arguments: object) -> Any:
        try:
            return self._ray.get(getattr(self._actor, method).remote(*arguments))
        except self._ray.exceptions.RayTaskError:
            raise  # a bug of ours
        except self._ray.exceptions.RayError as error:
            self.leave()  # it may only be cut off, and must not keep its GPU
            problem = type(error).__name__
            raise NodeLost(f"{self.name} is lost ({problem}). Its trial runs elsewhere.") from None

    def leave(self) -> None:
        self._ray.kill(self._actor)


class _Pipes(io.RawIOBase):
    """What is written goes out with the next read, so a request costs one call."""

    def __init__(self, node: _Node, log: IO[bytes]) -> None:
        self._node, self._log = node, log
        self._outgoing, self._incoming = bytearray(), io.BytesIO()

    def readable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._outgoing += data
        return len(data)

    def readinto(self, buffer: Any) -> int:
        if count := self._incoming.readinto(buffer):
            return count
        sent, self._outgoing = bytes(self._outgoing), bytearray()
        reply, logged = self._node.call("exchange", sent)
        self._log.write(logged)
        self._incoming = io.BytesIO(reply)
        return self._incoming.readinto(buffer)


class _Relayed:
    def __init__(self, node: _Node, log: IO[bytes]) -> None:
        self._node = node
        self.stdin: Any = _Pipes(node, log)
        self.stdout: Any = io.BufferedReader(self.stdin)

    def kill(self) -> None:
        with contextlib.suppress(NodeLost):
            self._node.call("end")

    def wait(self) -> int:
        return int(self._node.call("end"))


class RayWorker(RemoteWorker):
    def __init__(
        self,
        node: _Node,
        platform: Platform,
        python: str | None,
        deadline_s: float,
        sending: threading.Lock,
    ) -> None:
        super().__init__(platform.name, python, deadline_s, (), sending)
        self._node, self._platform, self._python = node, platform, python
        self._admitted = False

    def _spawn(self) -> Process:
        if problem := self._node.call("start", self._python, ["-c", STARTER]):
            raise self._unreachable(problem)
        return _Relayed(self._node, self._log)

    def _unreachable(self, problem: str) -> Unavailable:
        return NodeLost(f"{self._node.name} starts no worker: {problem}")

    def stop(self) -> None:
        with contextlib.suppress(NodeLost):
            super().stop()

    def interrupt(self) -> None:
        if not self._admitted:  # it may still be waiting for its GPU
            self._node.leave()
        super().interrupt()

    def admit(self) -> None:
        try:
            self.describe()
            tiny_graph.build_and_run(self, 0)
            problem = platform_diff.difference(self._platform, self.describe().platform)
        except NodeLost:
            raise
        except (PlanforgeError, OSError) as error:
            problem = str(error)
        if problem:
            self._node.leave()
            raise NodeLost(f"{self._node.name} takes no part: {problem}")
        self._admitted = True


@contextlib.contextmanager
def cluster(platform: Platform, python: str | None, deadline_s: float) -> Iterator[list[RayWorker]]:
    """A worker for each GPU, or for each node if the backend uses none."""
    ray = _connect()
    try:
        ray.cloudpickle.register_pickle_by_value(ray_relay)
        gpus = int(platform.compute_capability is not None)
        with contextlib.ExitStack() as stack:
            workers = []
            for facts in (node for node in ray.nodes() if node["Alive"]):
                has, sending = facts["Resources"], threading.Lock()
                for _ in range(int(has.get("GPU", 0)) if gpus else has.get("CPU", 0) >= 1):
                    node = _Node(ray, facts, gpus)
                    worker = RayWorker(node, platform, python, deadline_s, sending)
                    workers.append(stack.enter_context(worker))
            if not workers:
                problem = f"no node of the cluster has a {'GPU' if gpus else 'CPU'}."
                raise ConfigError("tune.executor", "ray", problem, "add one with `ray start`.")
            yield workers
    finally:
        ray.shutdown()


def _connect() -> Any:
    try:
        ray = importlib.import_module("ray")
    except ImportError:
        problem, fix = "Ray is not installed.", "install planforge's `ray` extra."
        raise ConfigError("tune.executor", "ray", problem, fix) from None
    try:
        # With an address, Ray never starts a cluster of its own.
        address = os.environ.get("RAY_ADDRESS") or "auto"
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        fix = "run `ray start` on this machine, or set RAY_ADDRESS to the head's HOST:PORT."
        raise ConfigError("tune.executor", "ray", f"no cluster answers: {error}", fix) from None
    return ray
