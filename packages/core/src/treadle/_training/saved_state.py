"""A trainer's state as one tree."""

from collections.abc import Mapping
from typing import Any

from treadle._errors import ConfigError, TreadleError, warn
from treadle._state import shards
from treadle._state.generators import diverge
from treadle._state.memory import shared, unshared
from treadle._training.parts import Parts


def save(parts: Parts) -> dict[str, Any]:
    world, updater, at = parts.world, parts.updater, parts.position
    changed = shared(parts.memory.state_among(world), world)
    model = parts.memory.sides["updater"]
    weights = {
        key: each if key == "model" else model.packed(each)
        for key, each in updater.state_dict().items()
    }
    if not updater.implements("load_state_dict") and weights.keys() - {"model"}:
        raise ConfigError(
            f"the updater {type(updater).__name__} has state_dict but no load_state_dict, so a "
            "resume would lose its state: define it"
        )
    plugins = {n: p for n, p in parts.plugins.named.items() if hasattr(p, "state_dict")}
    copied = [
        name for name in plugins if world.rank and getattr(plugins[name], "replicated", False)
    ]
    own: dict[str, Any] = {
        "data": parts.feed.state_dict(),
        "random": parts.unpickled_random or parts.random.get(),
        "changed": changed,
        "plugins": {name: plugins[name].state_dict() for name in plugins if name not in copied},
    } | ({"data_rank": world.data_rank} if world.data_rank != world.rank else {})
    if loop := parts.variables.state_dict():
        own["loop"] = shared(loop, world, "changed")
    others = world.gather(shards.without(own) if world.rank else None)[1:]
    if world.sharded:  # every rank has a part of their arrays to save
        own["plugins"] = own["plugins"] | {name: plugins[name].state_dict() for name in copied}
    return own | {
        "iteration": at.iteration,
        "elapsed": at.elapsed,
        "elapsed_before": at.elapsed_before,
        "updater": weights,
        "log": parts.log.state_dict(),
        "ranks": others,
    }


def load(parts: Parts, state: Mapping[str, Any], replay: bool) -> None:
    world, at, plugins = parts.world, parts.position, parts.plugins.named
    if at.turn is not None:
        raise TreadleError(
            "load_state_dict can only be called in the restore hook or between runs. To go back, "
            "call request_stop, load the state, and call run() again."
        )
    ranks = [state, *state["ranks"]]
    then = [each.get("data_rank", rank) for rank, each in enumerate(ranks[1:], 1)]
    same_world = [0, *then] == world.gather(world.data_rank)
    own = shards.restored(ranks[world.rank], state) if same_world and world.rank else state
    if not same_world and world.rank == 0:
        was, now = _ranks(len(ranks), len({0, *then})), _ranks(world.size, world.data_size)
        warn(
            f"the run had {was} and now has {now.replace(' ranks', '')}. The weights and the "
            "optimizer are restored, but random draws and the plugins' unfinished averages are no "
            "longer exact. The order of the data is kept only if it comes from a SerialIterator "
            "and the batch size summed over all ranks is unchanged."
        )
    model = parts.memory.sides["updater"]
    weights = state["updater"].items()
    parts.updater.load_state_dict(
        {key: x if key == "model" else model.unpacked(x) for key, x in weights}
    )
    if "changed" in own:  # the first release's states have none
        parts.memory.load_state_dict(unshared(own["changed"], state["changed"]))
    parts.variables.pending = dict(unshared(own.get("loop", {}), state.get("loop", {}), "changed"))
    parts.random.set(own["random"])  # so that the feed sees which of them the data's state sets
    parts.feed.load_state_dict(own["data"], replay=replay)
    parts.log.load_state_dict(state["log"])
    at.iteration, at.elapsed = state["iteration"], state["elapsed"]
    at.elapsed_before = state["elapsed_before"]
    for name, saved in {**state["plugins"], **own["plugins"]}.items():
        if hasattr(plugins.get(name), "load_state_dict"):
            plugins[name].load_state_dict(saved)
    parts.random.set(own["random"])  # last, since loading the rest may have drawn
    if not same_world:
        diverge(world, parts.random)
    parts.restored, parts.unpickled_random = True, None
    at.updated = parts.feed.failed = False


def _ranks(size: int, shares: int) -> str:
    return f"{size} ranks" + f" (data_size {shares})" * (shares != size)
