"""`provenance.rebuild` in words, for the terminal and the report."""

from planforge.runtime.manifest import Manifest


def rebuild_account(manifest: Manifest) -> list[str]:
    """The outcome, then each way that failed before it. Empty for an ordinary search."""
    record = manifest.provenance.get("rebuild")
    if not record:
        return []
    outcome = (
        f"a {record['asked']} was asked for, and a search from the earlier route passed"
        if record["passed"] == "search"
        else f"the {record['passed']} passed: {record['reached']}"
    )
    return [outcome, *(f"the {way} failed: {why}" for way, why in record["failed"].items())]


def was_searched(manifest: Manifest) -> bool:
    return bool(manifest.provenance.get("rebuild", {}).get("passed", "search") == "search")


def why_no_default(manifest: Manifest) -> str:
    return (
        "did not run, or the budget ended before it"
        if was_searched(manifest)
        else "not built, as there was no search"
    )
