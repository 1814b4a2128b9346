"""What a path holds. Light enough for the compose stage."""

import os
import posixpath
import unicodedata
from collections.abc import Callable
from pathlib import Path

from planforge.data.formats import tables
from planforge.data.settings import DataSettings
from planforge.errors import ConfigError, PlanforgeError

IMAGE_SUFFIXES = tuple(
    f".{end}"
    for end in "jpg jpeg jpe jfif pjpeg png bmp dib webp tif tiff gif ppm pgm pbm pnm".split()
)
AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff")
_SUFFIXES = {
    "arrays": (".npz", ".npy"),
    "table": tables.SUFFIXES,
    "images": IMAGE_SUFFIXES,
    "text": (".txt",),
    "audio": AUDIO_SUFFIXES,
    "polygraphy": (".json",),
    "script": (".py",),
}
_UNREADABLE = (".heic", ".heif", ".avif", ".pkl", ".pickle", ".pt", ".pth")
_LEFT_BEHIND = frozenset(
    (
        "__macosx",
        "__pycache__",
        "@eadir",
        "#recycle",
        "$recycle.bin",
        "lost+found",
        "thumbs.db",
        "desktop.ini",
        "system volume information",
    )
)


def is_stray(name: str) -> bool:
    """Hidden files, and what operating systems, file servers, Office and Python leave behind."""
    return name.startswith((".", "~$", "@__thumb")) or name.lower() in _LEFT_BEHIND


def visible(folder: Path) -> list[Path]:
    return walk(folder, is_stray)


def survey(path: Path, settings: DataSettings) -> tuple[str, list[Path]]:
    """The kind of data at `path`, and its files."""
    files = sorted(visible(path), key=lambda file: file.parts) if path.is_dir() else [path]
    found = {k: [f for f in files if f.suffix.lower() in ends] for k, ends in _SUFFIXES.items()}
    if odd := [file for file in files if file.suffix.lower() in _UNREADABLE]:
        raise PlanforgeError(
            f"{odd[0]} is in a format that is not read, and pickles never are. Save tensors as "
            ".npz and images as PNG or JPEG, or move it away."
        )
    if settings.annotations and found["images"]:
        return "images", found["images"]
    if settings.format != "auto":
        if found["table"] and settings.format in ("text", "images", "audio"):
            return "table", found["table"]
        if chosen := found[settings.format] or files * path.is_file():
            return settings.format, chosen
    elif found["arrays"] and found["images"]:
        problem = f"{path} holds both arrays and images."
        raise ConfigError("data.format", "auto", problem, "set it to arrays or images.")
    else:
        for kind, members in found.items():
            if members and (path.is_file() or kind != "script"):
                return kind, members
    endings = ", ".join(end for ends in _SUFFIXES.values() for end in ends[:2])
    fix = f"point it at files ending in {endings}, or set data.format or data.loader."
    raise ConfigError("data.path", str(path), "it holds no samples in a known format.", fix)


def walk(
    folder: Path, skip: Callable[[str], bool] | None = None, above: tuple[Path, ...] = ()
) -> list[Path]:
    """Every file, through linked folders too."""
    if (real := folder.resolve()) in above:
        return []
    files = []
    for entry in folder.iterdir():
        if not (skip and skip(entry.name)):
            files += walk(entry, skip, (*above, real)) if entry.is_dir() else [entry]
    return files


def image_name(table: Path, cell: object) -> str:
    """Relative to the table's folder. macOS may have stored its accents in another form."""
    name = str(cell).strip().replace("\\", "/")
    forms = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((form for form in forms if os.path.exists(table.parent / form)), name)


def referenced(path: Path, settings: DataSettings) -> list[str]:
    """The folders or files that tables at `path` name, relative to `path`'s parent."""
    kind, files = survey(path, settings)
    found = set()
    for table in files if kind == "table" and settings.format != "text" else ():
        for _, record in tables.read(table, settings.columns):
            cell = record.get("audio" if settings.format == "audio" else "", record.get("image"))
            if cell is None or ("text" in record and settings.format == "auto"):
                break
            name = image_name(table, cell)
            image = posixpath.normpath(table.parent.relative_to(path.parent) / name)
            if not image.startswith(f"{path.name}/"):
                folder = posixpath.dirname(image)
                found.add(folder if folder.strip("./") else image)
    return sorted(found)
