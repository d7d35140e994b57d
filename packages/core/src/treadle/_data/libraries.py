"""What data libraries leave out of their states. None of them is imported."""

from collections.abc import Collection
from typing import Any

from treadle._state.kinds import is_hugging_face_stream, is_named


def why_replay(parts: Collection[Any], draws: bool) -> str | None:
    """Why loading the state of data with these parts would not be exact, if it would not."""
    if any(is_named(part, "datasets", "BufferShuffledExamplesIterable") for part in parts):
        return "a Hugging Face stream does not save its shuffle buffer"
    if draws and any(map(is_hugging_face_stream, parts)):
        return "a Hugging Face stream runs its random transforms again on loading its state"
    return None


def why_unrepeatable(part: Any) -> str | None:
    """What in this part is seeded from the clock, and how to fix that."""
    if is_named(part, "webdataset", "ResampledShards") and not part.deterministic:
        return "WebDataset resamples shards by the clock: use ResampledShards(deterministic=True)"
    shuffles = is_named(part, "webdataset", "FilterFunction") and (
        getattr(part.f, "__name__", "") == "_shuffle"
    )
    if shuffles and len(part.args) < 3 and part.kw.get("rng") is part.kw.get("seed") is None:
        return "WebDataset seeds its shuffle from the clock: give it a seed, or use detshuffle"
    return None


def estimates_length(part: Any) -> bool:
    """Grain counts the examples that a filter drops, and WebDataset is told its length."""
    return is_named(part, "grain", "FilterMapDataset") or is_named(
        part, "webdataset", "DataPipeline"
    )
