"""A trainer's state as one tree."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from treadle._errors import ConfigError, logger, warn
from treadle._random import diverge

if TYPE_CHECKING:
    from treadle._trainer import Trainer


def save(trainer: Trainer) -> dict[str, Any]:
    world, updater = trainer.world, trainer.updater
    weights = updater.state_dict()
    if not updater.implements("load_state_dict") and weights.keys() - {"model"}:
        raise ConfigError(
            f"the updater {type(updater).__name__} has state_dict but no load_state_dict, so a "
            "resume would lose its state: define it"
        )
    own = {
        "data": trainer._feed.state_dict(),
        "random": trainer._unpickled_random or trainer._generators.get(),
        "plugins": {
            name: plugin.state_dict()
            for name, plugin in trainer.plugins.items()
            if hasattr(plugin, "state_dict")
            and not (world.rank and getattr(plugin, "replicated", False))
        },
    }
    return own | {
        "iteration": trainer.iteration,
        "elapsed": trainer.elapsed,
        "elapsed_before": trainer._elapsed_before,
        "updater": weights,
        "log": trainer.log._state(),
        "ranks": world.gather(own if world.rank else None)[1:],
    }


def load(trainer: Trainer, state: Mapping[str, Any]) -> None:
    world, ranks = trainer.world, [state, *state["ranks"]]
    same_world = len(ranks) == world.size
    own = ranks[world.rank if same_world else 0]
    if not same_world and world.rank == 0:
        warn(
            f"the run had {len(ranks)} ranks and now has {world.size}. Weights and optimizer go "
            "on; data order, random draws and the plugins' open windows are no longer exact."
        )
    if not trainer.updater.implements("state_dict"):
        logger.warning(
            "%s has no state_dict, so the resume is exact only if it holds nothing but parameters",
            type(trainer.updater).__name__,
        )
    trainer.updater.load_state_dict(state["updater"])
    trainer._feed.load_state_dict(own["data"])
    trainer.log._load(state["log"])
    trainer.iteration, trainer.elapsed = state["iteration"], state["elapsed"]
    trainer._elapsed_before = state["elapsed_before"]
    for name, saved in {**state["plugins"], **own["plugins"]}.items():
        if hasattr(trainer.plugins.get(name), "load_state_dict"):
            trainer.plugins[name].load_state_dict(saved)
    trainer._generators.set(own["random"])  # last, since loading the rest may have drawn
    if not same_world:
        diverge(world.rank)
