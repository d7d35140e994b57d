"""An updater's modules and optimizers by name, and their state."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle import ConfigError, StepOptions
from treadle_torch import _buffers, _modules
from treadle_torch._optimizers import Drive
from treadle_torch._tensors import as_tensor


class Parts:
    def __init__(self, roots: Mapping[str, nn.Module], drives: dict[str, Drive]) -> None:
        self.roots, self.drives = dict(roots), drives
        #: The parts of the state that hold weights, each with its modules by their keys' prefix.
        self.sections = {"model": {f"{n}." * (len(roots) > 1): m for n, m in roots.items()}}
        self._frozen = {name for name, p in self.parameters().items() if not p.requires_grad}
        self._buffers = _buffers.Buffers(self.roots)

    def move(self, device: torch.device) -> None:
        for root in self.roots.values():
            root.to(device)
        for drive in self.drives.values():
            if drive.optimizer.state:  # loading puts each tensor beside its parameter
                drive.load_own(drive.optimizer.state_dict())

    def places(self) -> list[_modules.Place]:
        return list(_modules.walk(self.roots))

    def parameters(self) -> dict[str, nn.Parameter]:
        return _modules.named_parameters(self.roots)

    def names(self) -> dict[int, str]:
        """Each parameter's name by its id. Every optimizer's parameters must be among them."""
        names = {id(parameter): name for name, parameter in self.parameters().items()}
        for key, drive in self.drives.items():
            own = drive.parameters()
            if foreign := sum(id(parameter) not in names for parameter in own):
                which = f" {key!r}" if len(self.drives) > 1 else ""
                raise ConfigError(
                    f"the optimizer{which} is over other parameters: {foreign} of its {len(own)} "
                    f"are not in {' or '.join(self.roots)}. Make it from the parameters of the "
                    "very modules that the updater gets, after any layer has been replaced."
                )
        return names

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
            pairs.append((parameter, value))
        return pairs

    @functools.cached_property
    def first_switches(self) -> dict[str, bool]:
        """As the first run found them. Only what it changes is saved, so the factory may change."""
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
        state = {key: _modules.weights(roots) for key, roots in self.sections.items()}
        if switched := _modules.switches(self.roots).items() - self.first_switches.items():
            state["switched"] = dict(sorted(switched))
        if resized := self._buffers.changed():
            state["resized"] = resized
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
        for key, each in saved.items():
            self.drives[key].load_state_dict(each, self.parameters())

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
