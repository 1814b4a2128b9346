"""Which class the images of each subfolder belong to."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from planforge.data.formats import listing
from planforge.errors import ConfigError

_SPLITS = frozenset(
    "train training val valid validation dev eval test testing calib calibration selection "
    "acceptance".split()
)


def labels(roots: Sequence[Path], classes: Sequence[str]) -> dict[Path, int | str]:
    """Class folder -> its number, or its name if that says the number.

    `roots` are the folders of all sets, since one set may lack a class.
    """
    parents = [parent for root in roots for parent in _parents(root, classes)]
    names = {
        folder: unicodedata.normalize("NFC", folder.name)  # macOS stores accents apart
        for parent in parents
        for folder in _subfolders(parent)
    }
    files = {folder: listing.visible(folder) for folder in names}
    filled = {name for folder, name in names.items() if _has_images(files[folder])}
    if classes or all(name.isdecimal() for name in filled):
        return {**names}
    if len(filled) < 2:
        return {}
    order = sorted(set(names.values()))
    for folder, name in names.items():
        if files[folder] and name not in filled and name < max(filled):
            raise _unclear(f"{folder} holds files but no images, so it may or may not be a class.")
    _check_spelling(names)
    numbers = {name: number for number, name in enumerate(order)}
    return {folder: numbers[name] for folder, name in names.items()}


def _parents(root: Path, classes: Sequence[str]) -> list[Path]:
    """The folders that hold the classes: `root`, or its `train` and `val`."""
    folders = _subfolders(root)
    splits = [f for f in folders if f.name.lower() in _SPLITS and f.name not in classes]
    if not splits:
        return [root]
    others = [f for f in folders if f not in splits and _has_images(listing.visible(f))]
    if others and len(splits) > 1 and not classes:
        raise _unclear(f"{splits[0]} looks like a part of a data set, but {others[0]} does not.")
    return [root] if others else splits


def _subfolders(folder: Path) -> list[Path]:
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    return [entry for entry in entries if not listing.is_stray(entry.name) and entry.is_dir()]


def _has_images(files: Iterable[Path]) -> bool:
    return any(file.suffix.lower() in listing.IMAGE_SUFFIXES for file in files)


def _check_spelling(names: Mapping[Path, str]) -> None:
    """`A` beside `a` is two classes. `Cat` in one set and `cat` in another may be one."""
    places: dict[str, dict[str, set[Path]]] = {}
    for folder, name in names.items():
        places.setdefault(name.casefold(), {}).setdefault(name, set()).add(folder.parent)
    for spellings in places.values():
        if len(spellings) > 1 and not set.intersection(*spellings.values()):
            raise _unclear(f"the folders {' and '.join(spellings)} differ only in letter case.")


def _unclear(problem: str) -> ConfigError:
    fix = "list the classes in the model's order, or move away the folders that are not classes."
    return ConfigError("data.classes", [], problem, fix)
