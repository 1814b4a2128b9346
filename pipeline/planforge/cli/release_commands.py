"""Commands that run, check, sign and serve releases."""

from pathlib import Path
from typing import Annotated

import typer

Release = Annotated[Path, typer.Argument(metavar="DIR")]
PublicKey = Annotated[Path | None, typer.Option(help="A public key that must have signed it.")]


def keygen(key: Annotated[Path, typer.Argument(metavar="KEY")]) -> None:
    """Write a new Ed25519 private key to KEY, and its public key to KEY.pub."""
    from planforge.release.signing import generate_key

    public = generate_key(key)
    print(f"Keep {key} secret and out of git. Give {public} to whoever loads your releases.")


def sign(folder: Release, key: Annotated[Path, typer.Option(help="The private key.")]) -> None:
    """Sign a release."""
    from planforge.release import signing

    signing.sign(folder, signing.read_private_key(key))
    print(f"{folder} is signed.")


def verify(
    folder: Release,
    key: PublicKey = None,
    run: Annotated[bool, typer.Option("--run", help="Also run its synthetic input.")] = False,
    device: Annotated[int, typer.Option(help="The CUDA device index.")] = 0,
) -> None:
    """Check that a release holds exactly the files that its manifest lists."""
    from planforge.cli.verifying import verify_and_tell

    verify_and_tell(folder, key, run, device)


def predict(
    folder: Annotated[Path, typer.Argument(metavar="RELEASE")],
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...",
            help="A text, two with a tab between them, or an image or audio file. "
            "`-` reads one from each line of the standard input.",
        ),
    ],
    query: Annotated[
        str | None, typer.Option(help="A query or question to pair with each text.")
    ] = None,
    key: PublicKey = None,
    device: Annotated[int, typer.Option(help="The CUDA device index.")] = 0,
) -> None:
    """Run a release on raw items, and print a line of JSON for each."""
    from planforge.cli.predicting import predict_and_print

    predict_and_print(folder, inputs, query, key, device)


def triton(
    folder: Release,
    repository: Annotated[Path, typer.Argument(metavar="REPOSITORY")],
    name: Annotated[str | None, typer.Option(help="The model's. Default: the target's.")] = None,
    version: Annotated[int, typer.Option(min=1, help="The model's version.")] = 1,
    config: Annotated[
        Path | None, typer.Option(help="Part of a config.pbtxt to merge in, such as batching.")
    ] = None,
    key: PublicKey = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Take texts, images or audio, as `predict` does.")
    ] = False,
    loader: Annotated[
        bool, typer.Option("--loader", help="Use the Python backend, even for a plain engine.")
    ] = False,
) -> None:
    """Add a release to a Triton model repository."""
    from planforge.release.triton.repository import add_model

    model = add_model(folder, repository, name, version, config, key, print, raw=raw, loader=loader)
    print(f"Wrote version {version} of {model}.")


COMMANDS = (predict, keygen, sign, verify, triton)
