"""How large Triton's batches get, and how long a request waits for others."""

from planforge.errors import PlanforgeError
from planforge.release.triton.own_settings import OwnSettings
from planforge.runtime.manifest import Manifest, Serving


def largest_batch(own: OwnSettings, serving: Serving | None, usual: int, most: int) -> int:
    """The user's, or else the tuned one, or else `usual`. 0 means that Triton does not batch."""
    size, joins = own.max_batch_size, own.message.HasField("dynamic_batching")
    if not most and (size or joins):
        raise PlanforgeError(
            "Triton cannot batch this engine: that takes one dynamic first dimension, shared by "
            "all inputs and outputs. Remove max_batch_size and dynamic_batching."
        )
    if size is None:
        size = min(serving.batch, most) if serving else usual
    if not 0 <= size <= most:
        raise PlanforgeError(
            f"max_batch_size is {size}, but the engine's profiles take 1 to {most}. "
            "Lower it, or widen the profile and build again."
        )
    if joins and not size:
        raise PlanforgeError("dynamic_batching needs a max_batch_size above 0. Remove either.")
    for preferred in own.message.dynamic_batching.preferred_batch_size:
        if not 0 < preferred <= size:
            raise PlanforgeError(f"preferred_batch_size has {preferred}. Use 1 to {size}.")
    return size


def obstacle(manifest: Manifest, raw: bool = False) -> str:
    """Why one request could change the answer to another, if it could."""
    if not (raw or manifest.has_independent_rows):  # `predict` knows which items may share a batch
        return "validation did not show that the rows of a batch leave each other alone"
    return ""


def unbatched(why: str) -> str:
    return (
        f"Requests are not batched together, as {why}. To batch them all the same, put "
        "`dynamic_batching {}` in the --config file."
    )


def dynamic_batching(serving: Serving | None) -> dict[str, int]:
    """A request waits as long as a batch takes to arrive at the tuned rate, if the limit allows."""
    if serving is None:
        return {}
    wait_ms = serving.p99_ms / serving.streams
    if serving.p99_limit_ms is not None:  # the other half is for the server and the network
        wait_ms = min(wait_ms, max(serving.p99_limit_ms - serving.p99_ms, 0) / 2)
    return {"max_queue_delay_microseconds": round(wait_ms * 1000)}
