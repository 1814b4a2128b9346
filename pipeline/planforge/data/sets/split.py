"""Three disjoint sets, by a seeded hash of content, so that adding data moves few samples."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

from planforge.data.batches.layout import Layout
from planforge.data.sample import Sample
from planforge.errors import PlanforgeError

SETS = ("calibration", "selection", "acceptance")
_SELECTION_SHARE = 0.4
_GROUP = "group "


def keys(sample: Sample, layout: Layout) -> list[str]:
    """Samples that share a key belong in one set: a key for each row's content, and its group."""
    groups = [f"{_GROUP}{row.group}" for row in sample.rows if row.group is not None]
    return groups + row_keys(sample, layout)


def row_keys(sample: Sample, layout: Layout) -> list[str]:
    """Equal for copies of a row, however they are padded."""
    count, found = len(sample.rows), []
    sizes = [len(array) for array in sample.feed.values() if array.ndim]
    size = count if count in sizes else max([count, *sizes[:1]])  # further rows may fill a batch
    for index in range(count):
        digest = hashlib.sha256()
        for name, array in sample.feed.items():
            row = array[index] if array.shape[:1] == (size,) else array
            if layout.mask and name in layout.padded and array.shape[:1] == (size,):
                row = row[sample.feed[layout.mask][index] != 0]
            digest.update(f"{name}{row.shape}".encode() + row.tobytes())
        found.append(digest.hexdigest())
    return found


def distinct_rows(all_keys: Iterable[Sequence[str]]) -> int:
    return len({key for own in all_keys for key in own if not key.startswith(_GROUP)})


def _hash(seed: int, purpose: str, key: str) -> float:
    digest = hashlib.sha256(f"{seed} {purpose} {key}".encode()).digest()
    return int.from_bytes(digest[:8]) / 2**64


def _clusters(all_keys: Sequence[Sequence[str]]) -> dict[str, list[int]]:
    """Positions of the samples that are linked through shared keys, by a key that names them."""
    parent: dict[str, str] = {}

    def root(key: str) -> str:
        while parent.setdefault(key, key) != key:
            parent[key] = parent[parent[key]]
            key = parent[key]
        return key

    for own in all_keys:
        roots = {root(key) for key in own}
        # A group names its cluster ("g" sorts after hex digits), so new members do not move it.
        parent.update(dict.fromkeys(roots, max(roots)))
    clusters: dict[str, list[int]] = {}
    for position, own in enumerate(all_keys):
        clusters.setdefault(root(own[0]), []).append(position)
    return clusters


def overlap(
    all_keys: Sequence[Sequence[str]], sets: Mapping[str, Sequence[int]]
) -> tuple[int, int] | None:
    """Two positions in different sets that share a row or a group, if there are any."""
    seen: dict[str, tuple[str, int]] = {}
    for name, positions in sets.items():
        for position in positions:
            for key in all_keys[position]:
                if seen.setdefault(key, (name, position))[0] != name:
                    return seen[key][1], position
    return None


def assign(
    all_keys: Sequence[Sequence[str]], rows: Sequence[int], seed: int, calibration_samples: int
) -> dict[str, list[int]]:
    """The positions in each set, shuffled. `rows` is the number of rows in each sample."""
    clusters = _clusters(all_keys)
    if len(clusters) < len(SETS):
        raise PlanforgeError(
            f"the data holds {len(clusters)} distinct samples, groups or batches, but calibration, "
            "selection and acceptance each need their own. Give at least 3, better a few hundred."
        )
    order = sorted(clusters, key=lambda key: _hash(seed, "order", key))
    room, taken = min(calibration_samples, sum(rows) // 4), 0
    for key in order[:-2]:
        room -= sum(rows[position] for position in clusters[key])
        if room < 0 and taken:
            break
        taken += 1
    rest = {key: _hash(seed, "side", key) for key in order[taken:]}
    # With few samples the share could leave a side empty.
    limit = min(max(_SELECTION_SHARE, min(rest.values())), sorted(rest.values())[-2])

    def positions(chosen: Iterable[str]) -> list[int]:
        return [position for key in chosen for position in clusters[key]]

    return {
        "calibration": positions(order[:taken]),
        "selection": positions(key for key, side in rest.items() if side <= limit),
        "acceptance": positions(key for key, side in rest.items() if side > limit),
    }
