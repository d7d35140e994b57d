"""A trainer's state as one tree."""

from collections.abc import Mapping
from typing import Any

from treadle._errors import ConfigError, TreadleError, warn
from treadle._state.generators import diverge
from treadle._state.memory import shared, unshared
from treadle._training.parts import Parts


def save(parts: Parts) -> dict[str, Any]:
    world, updater, at = parts.world, parts.updater, parts.position
    changed = shared(parts.memory.state_dict(), world)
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
    own = {
        "data": parts.feed.state_dict(),
        "random": parts.unpickled_random or parts.random.get(),
        "changed": changed,
        "plugins": {
            name: plugin.state_dict()
            for name, plugin in parts.plugins.named.items()
            if hasattr(plugin, "state_dict")
            and not (world.rank and getattr(plugin, "replicated", False))
        },
    }
    if loop := parts.variables.state_dict():
        own["loop"] = shared(loop, world, "changed")
    return own | {
        "iteration": at.iteration,
        "elapsed": at.elapsed,
        "elapsed_before": at.elapsed_before,
        "updater": weights,
        "log": parts.log.state_dict(),
        "ranks": world.gather(own if world.rank else None)[1:],
    }


def load(parts: Parts, state: Mapping[str, Any], replay: bool) -> None:
    world, at, plugins = parts.world, parts.position, parts.plugins.named
    if at.turn is not None:
        raise TreadleError(
            "load_state_dict is for the restore hook, or between runs: to go back, "
            "request_stop, load the state, and call run() again"
        )
    ranks = [state, *state["ranks"]]
    same_world = len(ranks) == world.size
    own = ranks[world.rank if same_world else 0]
    if not same_world and world.rank == 0:
        warn(
            f"the run had {len(ranks)} ranks and now has {world.size}. Weights and optimizer go "
            "on; data order, random draws and the plugins' open windows are no longer exact."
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
        diverge(world.rank)
    parts.restored, parts.unpickled_random = True, None
    at.updated = parts.feed.failed = False
