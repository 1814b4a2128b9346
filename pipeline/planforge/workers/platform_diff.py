"""Whether timings from two devices can be compared."""

from planforge.backends.protocol import Platform


def difference(wanted: Platform, found: Platform) -> str:
    """Empty if there is none."""
    ours, theirs = (
        {"device": p.device, "compute capability": p.compute_capability, **p.versions}
        for p in (wanted, found)
    )
    differing = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    return "; ".join(f"its {k} is {theirs.get(k)}, not {ours.get(k)}" for k in differing)
