"""Decoding images and recordings on several cores."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_THREADS = min(os.cpu_count() or 1, 8)


def in_order(decode: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Only a few results are in memory at a time."""
    rest = iter(items)
    with ThreadPoolExecutor(_THREADS) as pool:
        while some := list(itertools.islice(rest, 4 * _THREADS)):
            # Filters are global, so threads that each restored them would undo each other's.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                results = list(pool.map(decode, some))
            yield from results
