"""The `planforge` command. Each subcommand imports what it needs, so that all start quickly."""

from pathlib import Path
from typing import Annotated

import typer

from planforge.cli import (
    clean_command,
    diff_command,
    doctor_command,
    release_commands,
    route_commands,
)
from planforge.cli.reporting import run_and_exit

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
    model: Annotated[
        str | None,
        typer.Option(
            help="An ONNX file, a saved model's folder, a timm name, or a hub repository as "
            "OWNER/NAME[/FILE.onnx][@REVISION]."
        ),
    ] = None,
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


app.command()(doctor_command.doctor)
app.command()(route_commands.knobs)
app.command()(route_commands.routes)


@app.command()
def check(
    model: Annotated[
        Path | None, typer.Argument(help="An ONNX file. Without it, this project's.")
    ] = None,
    target: Annotated[str, typer.Option(help="The project's target to check.")] = "main",
    python: Annotated[str | None, typer.Option(help="The interpreter that has TensorRT.")] = None,
    build: Annotated[bool, typer.Option("--build", help="Build an engine too.")] = False,
    precision: Annotated[str, typer.Option(help="The precision of the graph.")] = "fp32",
) -> None:
    """Report whether TensorRT accepts a model. With TensorRT-RTX this needs no GPU."""
    from planforge.project.checking import check_model

    print(check_model(model, target, python, build, precision))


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
