"""An updater's modules and optimizers by name, and their state."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle import ConfigError, StepOptions
from treadle_torch import _buffers, _internals, _meshes, _modules
from treadle_torch._checks import logger
from treadle_torch._dtensors import laid_like
from treadle_torch._optimizers import Drive
from treadle_torch._tensors import as_tensor


class Parts:
    def __init__(self, roots: Mapping[str, nn.Module], drives: dict[str, Drive]) -> None:
        self.roots, self.drives = dict(roots), drives
        self.units = _meshes.units(roots.values())
        #: The parts of the state that hold weights, each with its modules by their keys' prefix.
        self.sections = {"model": {f"{n}." * (len(roots) > 1): m for n, m in roots.items()}}
        self._frozen = {name for name, p in self.parameters().items() if not p.requires_grad}
        self._buffers = _buffers.Buffers(self.roots)
        self._first: dict[str, nn.Parameter] = {}  # as the first run found them
        self._said_changed = False
        self.given_weights = False  # it has loaded weights alone, as init_from does

    def move(self, device: torch.device) -> None:
        for root in self.roots.values():
            root.to(device)
        for drive in self.drives.values():
            if drive.optimizer.state:  # loading puts each tensor beside its parameter
                drive.load_own(drive.optimizer.state_dict())

    def places(self) -> list[_modules.Place]:
        return list(_modules.walk(self.roots))

    def parameters(self) -> dict[str, nn.Parameter]:
        self.reshard()
        return _modules.named_parameters(self.roots)

    def reshard(self) -> None:
        """After a forward pass alone, FSDP leaves gathered parameters where the real ones were."""
        for unit in self.units:
            unit.reshard()

    def gathered(self) -> dict[int, Tensor]:
        """What FSDP computes with in the place of each of its parameters, by that one's id."""
        managed = (each for unit in self.units for each in _internals.fsdp_parameters(unit))
        return {id(each.sharded): each.gathered for each in managed if each.gathered is not None}

    def names(self) -> dict[int, str]:
        """Each parameter's name by its id. Every optimizer's parameters must be among them."""
        now = self.parameters()
        names = {id(p): name for each in (self._replaced(now), now) for name, p in each.items()}
        for key, drive in self.drives.items():
            own = drive.parameters()
            if foreign := sum(id(parameter) not in names for parameter in own):
                which = f" {key!r}" if len(self.drives) > 1 else ""
                raise ConfigError(
                    f"the optimizer{which} has other parameters than the model: {foreign} of its "
                    f"{len(own)} are not in {' or '.join(self.roots)}. Create it from the "
                    "parameters of the modules that you give the updater, after any layer is "
                    "replaced or sharded."
                )
        return names

    def _replaced(self, now: Mapping[str, nn.Parameter]) -> dict[str, nn.Parameter]:
        """The parameters in whose place the run has put others, as an EMA codebook does."""
        kept = set(map(id, now.values()))
        return {name: p for name, p in self._first.items() if name in now and id(p) not in kept}

    def _replace(self, names: Iterable[str]) -> None:
        """Leave these parameters to the optimizers, and give the model copies."""
        modules = {place.path: place.module for place in self.places()}
        for path, _, name in (each.rpartition("/") for each in names):
            old = getattr(modules[path], name)
            setattr(modules[path], name, nn.Parameter(old.detach().clone(), old.requires_grad))

    def matched(self, values: Mapping[str, Any]) -> list[tuple[nn.Parameter, Tensor]]:
        """Each value as a tensor, after the parameter of its name and shape."""
        parameters, pairs = self.parameters(), []
        for name, given in values.items():
            if name not in parameters:
                raise ConfigError.unknown("parameter", name, parameters)
            parameter, value = parameters[name], as_tensor(given)
            if value.shape != parameter.shape:
                raise ConfigError(
                    f"{name} has the shape {tuple(parameter.shape)}, not {tuple(value.shape)}"
                )
            pairs.append((parameter, laid_like(value, parameter)))
        return pairs

    @functools.cached_property
    def first_switches(self) -> dict[str, bool]:
        """As the first run found them. Only what it changes is saved, so the factory may change."""
        self._first = self.parameters()
        return _modules.switches(self.roots)

    def switch(self, names: str | Iterable[str], trains: bool) -> None:
        """Freeze or unfreeze. An optimizer leaves alone a parameter that has no gradient."""
        _ = self.first_switches  # so that this is a change, and is saved
        every = self.parameters()
        chosen = {name: every[name] for name in StepOptions.select(names, every)}
        chosen = {n: p for n, p in chosen.items() if p.is_floating_point() or p.is_complex()}
        if trains:
            self._check_can_train({n: p for n, p in chosen.items() if not p.requires_grad})
            self._frozen -= chosen.keys()
        for parameter in chosen.values():
            parameter.requires_grad = trains
            parameter.grad = parameter.grad if trains else None

    def _check_can_train(self, parameters: Mapping[str, Tensor]) -> None:
        stepped = {id(p) for drive in self.drives.values() for p in drive.parameters()}
        modules = (module for root in self.roots.values() for module in root.modules())
        wrappers = (m for m in modules if isinstance(m, nn.parallel.DistributedDataParallel))
        wrapped = {id(p) for each in wrappers for p in each.parameters()}
        for name, parameter in parameters.items():
            if id(parameter) not in stepped:
                raise ConfigError(
                    f"{name} cannot be unfrozen, as no optimizer has it: give the optimizer the "
                    "frozen parameters too"
                )
            if id(parameter) in wrapped and name in self._frozen:
                raise ConfigError(
                    f"{name} cannot be unfrozen, as DistributedDataParallel never averages what "
                    "was frozen when it was made: give the updater the model without that wrapper"
                )

    def state_dict(self) -> dict[str, Any]:
        names = self.names()
        state: dict[str, Any] = {key: _modules.weights(x) for key, x in self.sections.items()}
        if switched := _modules.switches(self.roots).items() - self.first_switches.items():
            state["switched"] = dict(sorted(switched))
        if resized := self._buffers.changed():
            state["resized"] = resized
        if replaced := self._replaced(now := self.parameters()):
            state["replaced"] = list(replaced)
        if any(map(_internals.holds_gradients, self.units)):
            state["unsynced_gradients"] = True
        if (others := now.keys() ^ self._first.keys()) and not self._said_changed:
            self._said_changed = True
            logger.warning(
                "the run has added or removed parameters, such as %s. A resume will fail unless "
                "the model is built as it is now. Make such changes before the run, if you can.",
                min(others),
            )
        return state | {"optimizers": {k: d.state_dict(names) for k, d in self.drives.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        names, saved = self.names(), state.get("optimizers", {})
        sections = {key: roots for key, roots in self.sections.items() if key in state or saved}
        resized, undo = state.get("resized", {}) if saved else None, list[Any]()
        try:
            for key, roots in sections.items():
                self._buffers.fit(roots, state.get(key, {}), resized, undo)
                _modules.check_weights(roots, state.get(key, {}), key, cast=not saved)
            self._check_optimizers(saved, names)
        except ConfigError:  # a state that is refused leaves the model as it was
            _buffers.put_back(undo)
            raise
        if saved:
            _modules.set_switches(self.roots, self.first_switches | state.get("switched", {}))
        for key, roots in sections.items():
            _modules.load_weights(roots, state.get(key, {}))
        self.given_weights = not saved
        now = self.parameters()
        replaced = self._replaced(now)
        for key, each in saved.items():
            self.drives[key].load_state_dict(each, now | replaced)
        self._replace(name for name in state.get("replaced", ()) if name not in replaced)

    def _check_optimizers(self, saved: Mapping[str, Any], names: dict[int, str]) -> None:
        if saved and set(saved) != set(self.drives):
            raise ConfigError(
                f"the optimizers have changed: they were {sorted(saved)}, and are now "
                f"{sorted(self.drives)}"
            )
        for key, each in saved.items():
            self.drives[key].check_state(each, names, f"optimizers/{key}")

    def held(self) -> list[object]:
        """The very tensors that `state_dict` saves."""
        self.reshard()
        weights = (root.state_dict(keep_vars=True).values() for root in self.roots.values())
        moments = (
            x.values()
            for d in self.drives.values()
            for x in d.optimizer.state.values()
            if isinstance(x, dict)
        )
        return [tensor for tensors in (*weights, *moments) for tensor in tensors]

    def frozen(self) -> list[str]:
        # Only what has been frozen from the start is sure to come out of the factory again.
        trained = {id(p) for d in self.drives.values() for p, s in d.optimizer.state.items() if s}
        named = self.parameters().items()
        still = {id(p) for name, p in named if name in self._frozen and not p.requires_grad}
        weights = _modules.live_weights(self.sections["model"])
        return [key for key, value in weights.items() if id(value) in still - trained]
