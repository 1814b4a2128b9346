"""`planforge doctor`: what is installed, and whether it works."""

import platform
from typing import TYPE_CHECKING, Annotated

import typer

from planforge.errors import PlanforgeError
from planforge.version import __version__

if TYPE_CHECKING:
    from planforge.project.backend_probe import Probe


def doctor(
    python: Annotated[str | None, typer.Option(help="Check this interpreter's runtimes.")] = None,
    device: Annotated[int, typer.Option(help="The CUDA device index.")] = 0,
    full: Annotated[bool, typer.Option("--full", help="Try every feature on tiny graphs.")] = False,
) -> None:
    """Show the driver, CUDA, cuDNN and runtime versions, and why a backend is unusable."""
    from planforge.backends.registry import BACKENDS
    from planforge.project.backend_probe import probe

    probes = [probe(name, python, device)[0] for name in BACKENDS]
    _show_installation(probes)
    if full and (broken := [*_unusable(probes), *_examine(probes, python, device)]):
        raise PlanforgeError(f"broken: {', '.join(broken)}. Put all of this in a bug report.")


def _show_installation(probes: list["Probe"]) -> None:
    from planforge.backends import hardware
    from planforge.cli.display import print_table

    versions = {k: v for p in probes if p.info for k, v in p.info.platform.versions.items()}
    machine = hardware.inventory()
    rows = [
        ("planforge", f"{__version__} on Python {platform.python_version()}"),
        ("CPU", machine.cpu),
        ("GPU", ", ".join(machine.gpus) or "none found"),
        ("driver", machine.driver or "none found"),
        ("CUDA", f"up to {versions['driver_cuda']}" if "driver_cuda" in versions else "none found"),
        ("cuDNN", versions.get("cudnn", "none loaded")),
    ]
    for found in probes:
        loaded = found.info.platform.versions.items() if found.info else ()
        detail = ", ".join(f"{k} {v}" for k, v in loaded if not k.startswith("driver"))
        state = f"unusable: {found.problem}" if found.problem else "works"
        rows.append((found.name, f"({detail}) {state}" if detail else state))
    print_table(("", ""), rows)


def _unusable(probes: list["Probe"]) -> list[str]:
    """A TensorRT beside a GPU was installed to be used, unless the other edition works."""
    compilers = [
        p
        for p in probes
        if p.info and p.info.dialect.compiles and p.info.platform.compute_capability
    ]
    needed = compilers or probes
    return [p.name for p in needed] if all(p.problem for p in needed) else []


def _examine(probes: list["Probe"], python: str | None, device: int) -> list[str]:
    from planforge import progress
    from planforge.cli.display import print_table
    from planforge.project.contract.cases import CASES
    from planforge.project.contract.examination import examine

    broken = []
    for info in (found.info for found in probes if found.info and not found.problem):
        name = info.platform.name
        print(f"\nTrying {name} {info.platform.versions['runtime']}.", flush=True)
        outcomes = list(progress.track(examine(info, python, device), name, len(CASES)))
        rows = [
            (o.case, o.state, o.message if o.state == "skipped" else f"{o.seconds:.1f} s")
            for o in outcomes
        ]
        print_table(("", "", ""), rows)
        for outcome in (o for o in outcomes if o.state == "BROKEN"):
            print(f"\n{name}, {outcome.case}: {outcome.message}", flush=True)
            broken.append(f"{outcome.case} on {name}")
    return broken
