"""How a TensorRT plugin library makes its plugins known, seen without running its code."""

from pathlib import Path

LISTING_FUNCTIONS = ("getCreators", "getPluginCreators")


def lists_its_plugins(library: Path) -> bool:
    """TensorRT must be asked to load such a library: opening it registers nothing."""
    return library.is_file() and _names_any(library, *LISTING_FUNCTIONS)


def registers_as_it_opens(library: Path) -> bool:
    return _names_any(library, "getPluginRegistry")


def _names_any(library: Path, *symbols: str) -> bool:
    content = library.read_bytes()
    return any(f"{symbol}\0".encode() in content for symbol in symbols)
