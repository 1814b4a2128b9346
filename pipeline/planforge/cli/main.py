"""The `planforge` command. Each subcommand imports what it needs, so that all start quickly."""

import platform
from pathlib import Path
from typing import Annotated

import typer

from planforge.cli import clean_command, diff_command, release_commands, route_commands
from planforge.cli.reporting import run_and_exit
from planforge.version import __version__

app = typer.Typer(
    help="Tuned, validated inference engines.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[OVERRIDE]...")] = None,
    model: Annotated[Path | None, typer.Option(help="An ONNX file.")] = None,
    data: Annotated[Path | None, typer.Option(help="A file or folder of samples.")] = None,
) -> None:
    """Make DIR a project. Overrides such as precision=fp16 are saved in it."""
    from planforge.config.overrides import parse_overrides
    from planforge.project.init import Init

    Init(folder, model, data, parse_overrides(overrides or []), print).run()
    print(f"{folder} is ready. Run `dvc repro` in it, or `planforge build`.")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def build(context: typer.Context) -> None:
    """Run `dvc repro` without an activated environment. Arguments go to DVC."""
    from planforge.project.commands import dvc_repro

    raise typer.Exit(dvc_repro(context.args))


@app.command()
def doctor(
    python: Annotated[str | None, typer.Option(help="Check this interpreter's runtimes.")] = None,
    device: Annotated[int, typer.Option(help="The CUDA device index.")] = 0,
) -> None:
    """Show the driver, CUDA, cuDNN and runtime versions, and why a backend is unusable."""
    from planforge.backends import hardware
    from planforge.backends.registry import BACKENDS
    from planforge.cli.display import print_table
    from planforge.project.backend_probe import probe

    probes = [probe(name, python, device)[0] for name in BACKENDS]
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


app.command()(route_commands.knobs)
app.command()(route_commands.routes)


@app.command()
def check(
    model: Annotated[
        Path | None, typer.Argument(help="An ONNX file. Without it, this project's.")
    ] = None,
    target: Annotated[str, typer.Option(help="The project's target to check.")] = "main",
    python: Annotated[str | None, typer.Option(help="The interpreter that has TensorRT.")] = None,
) -> None:
    """Report whether TensorRT's parser accepts a model. With TensorRT-RTX this needs no GPU."""
    from planforge.project.checking import check_model

    print(check_model(model, target, python))


for command in (*release_commands.COMMANDS, diff_command.diff, clean_command.clean):
    app.command()(command)


@app.command()
def save(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    file: Annotated[Path, typer.Argument(metavar="FILE")],
) -> None:
    """Save a release's route and each node's precision in a small file, for tune.from."""
    from planforge.tuning.winner import save_winner

    save_winner(folder, file)
    print(f"Saved. Build it again with tune.search=replay tune.from={file}")


def main() -> None:
    run_and_exit(app)
