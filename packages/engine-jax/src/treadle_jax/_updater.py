"""The base for custom steps, which gives all of the seam but `update`."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import treadle
from treadle import ConfigError, Graph, StepOptions, Tag, TreadleError, config
from treadle_jax import _hyperparameters, _ranks
from treadle_jax._batches import batch_of_arrays
from treadle_jax._engine import lasting, make_key
from treadle_jax._graph import graph_of
from treadle_jax._jaxprs import Atom
from treadle_jax._mesh import Joined, mesh_of
from treadle_jax._packing import Leaves
from treadle_jax._programs import Optimizer, Programs, accumulated
from treadle_jax._trace import Loss, Trace
from treadle_jax._trees import Tree, check_fit, check_saved, fitted, subtrees
from treadle_jax._world import JaxWorld

_ISOLATED = 2**30  # where the count of keys stands in `isolated()`, clear of training's
_MAX_LOSSES = 8


class JaxUpdater(treadle.Updater):
    """The base class for a custom JAX step, such as one with several optimizers.

    Define `update(batch)`, and call `step` there for each optimizer. The updater trains copies of
    the pytrees. Read the results from `params` and `state`.

    Args:
        params: The pytrees, by name.
        optimizers: An optax optimizer for each pytree that trains, under the same name. A pytree
            without one is frozen.
        state: As for `StandardUpdater`.
        key: As for `StandardUpdater`.
        accumulate: As for `StandardUpdater`.
        weight: As for `StandardUpdater`.
        clip_norm: As for `StandardUpdater`.
        split: As for `StandardUpdater`.
        batch_sharding: As for `StandardUpdater`.

    Example:
        >>> import optax
        >>> def loss(params, batch, key):
        ...     return (params["student"] - params["teacher"]) ** 2
        >>> class Distill(JaxUpdater):
        ...     def update(self, batch):
        ...         self.step("student", loss, batch)
        >>> updater = Distill({"student": 0.0, "teacher": 3.0}, {"student": optax.sgd(0.5)})
        >>> treadle.Trainer(updater, [np.zeros(1)], "1 epoch").run()
        >>> float(updater.params["student"])
        3.0
    """

    treadle_ignore: Sequence[str] = (
        *("_step_options", "_params", "_optimizers", "_built", "_state", "_seed_key", "_key"),
        *("_count", "_whole", "_programs", "_gradients", "_filters", "_kept", "_converts"),
        *("_hyperparameters", "_attempts", "_mesh"),
    )

    def __init__(
        self,
        params: Mapping[str, Any],
        optimizers: Mapping[str, Any],
        *,
        state: Any = None,
        key: jax.Array | int | None = None,
        accumulate: int = 1,
        weight: Callable[[Any], Any] | None = None,
        clip_norm: float | None = None,
        split: bool = False,
        batch_sharding: jax.sharding.NamedSharding | None = None,
    ) -> None:
        _check_parts(params, optimizers)
        self._step_options = StepOptions(weight=weight, clip_norm=clip_norm)
        self._mesh = mesh = mesh_of(jax.tree.leaves((dict(params), state)), batch_sharding)
        self._params = {k: Tree(x, "params", parameters=True, mesh=mesh) for k, x in params.items()}
        for name in optimizers:
            if not self._params[name].names:
                raise ConfigError(
                    f"the parameters {name!r} hold no floating-point array to train: pass a "
                    f"pytree of arrays, not this {type(params[name]).__name__}"
                )
        self._optimizers = {
            name: Optimizer(transform, self._params[name], self._step_options.clip_norm)
            for name, transform in optimizers.items()
        }
        self._built = self._injected()
        self._stateful, self._state = state is not None, Tree(state, "value", mesh=mesh)
        self._seed_key = self._key = make_key(key)  # the run's, and this rank's
        self._count = 0  # keys drawn, which is the same on every rank
        self.batches_per_step, self._split = accumulate, split
        # Checkpoints name a generator in `weight` by its path through this attribute.
        self._weight = weight
        self._whole = not split and accumulate == 1  # a step is one program
        self._programs: dict[tuple[str, Loss, bool], Programs] = {}
        self._gradients: dict[str, jax.Array] | None = None
        self._filters: list[Callable[[Tag], bool]] = []
        self._kept: tuple[Any, dict[str, tuple[Trace, Atom]]] = (None, {})
        self._converts = False
        self._attempts = 0  # steps, skipped ones too

    # For users.

    @property
    def params(self) -> Any:
        """A copy of the pytrees, by name. Later steps do not change it."""
        return {name: tree.whole(_copies(tree.leaves)) for name, tree in self._params.items()}

    @property
    def state(self) -> Any:
        """A copy of the model's state."""
        return self._state.whole(_copies(self._state.leaves))

    def next_key(self) -> jax.Array:
        """Return a new random key, different on each data rank. A resume continues the sequence."""
        self._count += 1
        key = jax.random.fold_in(self._key, self._count - 1)
        share = self._mesh.data_rank if self._mesh else 0  # its programs have one key for all
        return jax.random.fold_in(key, 2**32 - share) if share else key

    def step(self, name: str, loss: Loss, batch: Any) -> bool:
        """Update `params[name]` once to reduce a loss, and report the loss as `NAME/loss`.

        Args:
            name: The name of a pytree and its optimizer.
            loss: A function `loss(params, batch, key)`, which gets all the pytrees by name. With
                `state`, it is `loss(params, state, batch, key)`, and returns `(loss, new_state)`.
                Define it once, because each new function is compiled again.
            batch: What `update` was given.

        Returns:
            Whether the weights were updated.
        """
        if (optimizer := self._optimizers.get(name)) is None:
            raise ConfigError.unknown("optimizer", name, self._optimizers)
        programs = self._programs.get((name, loss, config.train)) or self._compile(name, loss)
        self._attempts += 1
        if not self._whole:
            return self._split_step(programs, optimizer, batch)
        own, moments, state = optimizer.params, optimizer.state, self._state
        if self._mesh is None:
            weight = self._step_options.weigh(batch)
        else:
            [(batch, weight)] = self._weighed(batch)
        if weight != 0:
            traced, values, state.buffers, own.buffers, moments.buffers = self._run(
                programs,
                programs.step(optimizer.frozen),
                batch,
                own.buffers,
                moments.buffers,
                state.buffers,
            )
            self._report(traced, values, weight, batch)
        self._count += 1
        return weight != 0

    def measure(self, name: str, loss: Loss, batch: Any) -> None:
        """Report the same values as `step`, without training. Call it in `evaluate`.

        Args:
            name: The name of a pytree. The loss is reported as `NAME/loss`.
            loss: As for `step`.
            batch: One batch.
        """
        if name not in self._params:
            raise ConfigError.unknown("pytree", name, self._params)
        programs = self._programs.get((name, loss, config.train)) or self._compile(name, loss)
        own = self._params[name].buffers
        weight, mesh = self._step_options.weigh(batch), self._mesh
        if mesh is not None:
            with treadle.intercept() as listeners:  # without any, it only keeps others company
                counts = listeners.report is not None or not mesh.spans
            batch = mesh.join(batch_of_arrays(batch), counts, weight, bool(self._filters))
            weight = batch.weight
        if weight != 0:
            state = self._state.buffers
            traced, values, scored = self._run(programs, programs.forward, batch, own, state)
            if mesh is None or batch.speaks:
                self._report(traced, values, weight, batch)
            for tag, leaves in (mesh.own_rows(scored, batch) if mesh else scored).items():
                treadle.tag(leaves[0] if len(leaves) == 1 else tuple(leaves), tag)
        self._count += self._count >= _ISOLATED

    # A step's parts.

    def _compile(self, name: str, loss: Loss) -> Programs:
        if sum(other[0] == name for other in self._programs) >= _MAX_LOSSES:
            self._programs.clear()
            warnings.warn(
                f"step({name!r}, ...) keeps getting new loss functions, and must compile "
                "each: define the function once, and put what changes in the batch",
                treadle.TreadleWarning,
                stacklevel=3,
            )
        state = self._state if self._stateful else None
        programs = Programs(name, loss, self._params, state, self._optimizers.get(name))
        self._programs[name, loss, config.train] = programs
        return programs

    def _run(self, programs: Programs, program: Any, batch: Any, *buffers: Leaves) -> Any:
        """Call a program, whose `buffers` begin with the parameters and end with the state."""
        if self._mesh is not None:
            return self._run_on_mesh(programs, program, batch, *buffers)
        given = batch_of_arrays(batch) if self._converts else batch
        others = [tree.buffers for tree in programs.others] if programs.others else []
        rest = (others, given, self._key, self._count)
        try:
            if self._filters:
                for tag, value in programs.inner(self._wants, buffers[0], buffers[-1], *rest):
                    self.offer(tag, value)
            return program(*buffers, *rest)
        except TypeError:
            # Batches are searched for what JAX cannot take only once it has refused one.
            ready = jax.tree.leaves(batch_of_arrays(batch))
            if self._converts or list(map(id, ready)) == list(map(id, jax.tree.leaves(batch))):
                raise
        self._converts = True
        return self._run(programs, program, batch, *buffers)

    def _run_on_mesh(
        self, programs: Programs, program: Any, batch: Joined, *buffers: Leaves
    ) -> Any:
        assert self._mesh is not None
        rest = ([tree.buffers for tree in programs.others], batch.arrays, self._key, self._count)
        if self._filters and batch.watching:
            for tag, value in programs.inner(self._wants, buffers[0], buffers[-1], *rest):
                whole = self._mesh.local(value)
                if batch.speaks:
                    self.offer(tag, whole)
        return program(*buffers, *rest)

    def _weighed(self, batch: Any) -> list[tuple[Any, float]]:
        """Each of the step's batches, as a program takes it, with its weight."""
        found = []
        for part, examples in self.micro_batches(batch):
            weight = self._step_options.weigh(part) if examples else None
            if self._mesh is not None:
                watching = bool(self._filters)
                part = self._mesh.join(batch_of_arrays(part), bool(examples), weight, watching)
                weight = part.weight
            found.append((part, examples if weight is None else weight))
        return found

    def _split_step(self, programs: Programs, optimizer: Optimizer, batch: Any) -> bool:
        own, moments, first = optimizer.params, optimizer.state, self._count
        weighed = self._weighed(batch)

        def again() -> None:
            count, self._count = self._count, first  # for the same keys
            try:
                self._differentiate(programs, own, batch, weighed, reports=False)
            finally:
                self._count = count

        self.repeatable(again, pure=True)
        try:
            state = self._differentiate(programs, own, batch, weighed, reports=True)
            if state is None or not self.gradient_hooks():
                return False
            own.buffers, moments.buffers = programs.apply(optimizer.frozen)(
                own.buffers, moments.buffers, list(self._at_hand().values())
            )
            self._state.buffers = state  # not from a skipped batch, whose statistics may be NaN
        finally:
            self._gradients = None
        return True

    def _differentiate(
        self, programs: Programs, own: Tree, batch: Any, weighed: list[Any], reports: bool
    ) -> Leaves | None:
        """Leave the mean gradients, and return the new state, or None if nothing has any weight."""
        total, gradients, state = sum(weight for _, weight in weighed), None, self._state.buffers
        for _, (part, weight) in zip(self.micro_batches(batch), weighed, strict=True):
            if weight:  # a mean over nothing is NaN, and a share of that is still NaN
                traced, values, state, new = self._run(
                    programs, programs.gradients, part, own.buffers, state
                )
                if reports:
                    self._report(traced, values, weight, part)
                gradients = new if weight == total else accumulated(gradients, new, weight / total)
            self._count += 1
        if gradients is None:
            gradients = [jnp.zeros_like(leaf) for leaf in own.leaves]
        elif any(g.dtype != dtype for g, dtype in zip(gradients, own.dtypes, strict=True)):
            gradients = [g.astype(dtype) for g, dtype in zip(gradients, own.dtypes, strict=True)]
        if (
            self.trainer is not None
            and self.trainer.world.size > 1
            and not self.trainer.world.sharded
        ):
            gradients, state, total = _ranks.average(self.trainer.world, gradients, state, total)
        self._gradients = dict(zip(own.keys(f"{programs.name}/"), gradients, strict=True))
        return state if total else None

    def _report(self, traced: Trace, values: Leaves, weight: float | None, batch: Any) -> None:
        if self._mesh is not None:
            values = list(map(self._mesh.local, values))
            if not batch.speaks:  # they are the same on all ranks, and must count once
                treadle.report({"loss": values[0]}, traced.name, 0)
                for path, name, value, _ in traced.reports:
                    treadle.report({} if values[value].ndim else {name: values[value]}, path, 0)
                return
        # Other processes' examples count too.
        usual = (batch.size or None) if self._mesh else None
        lasting.clear()
        for each in values:
            lasting[id(each)] = each
        treadle.report({"loss": values[0]}, traced.name, weight)
        for path, name, value, place in traced.reports:
            treadle.report({name: values[value]}, path, usual if place is None else values[place])
        if config.keep_graph_on_report and self.trainer is not None:
            # By key, since a key reported twice reaches plugins as a new array, the mean.
            if self._kept[0] is not self.trainer.observation:
                self._kept = (self.trainer.observation, {})
            sources = self._kept[1]
            sources.setdefault(f"{traced.name}/loss", (traced, traced.outputs[0]))
            for path, name, value, _ in traced.reports:
                sources.setdefault(f"{path}/{name}".lstrip("/"), (traced, traced.outputs[value]))

    # The seam.

    @contextmanager
    def stepping(self, batch: Any) -> Iterator[Callable[[], Any]]:
        attempts, count = self._attempts, self._count

        def progress() -> str:
            if self._attempts > attempts:
                return "updated"
            return "untouched" if self._count == count else "begun"

        yield progress

    def _every(self) -> dict[str, Any]:
        """The parameters that have an optimizer, frozen ones too."""
        return {
            key: leaf
            for name, optimizer in self._optimizers.items()
            for key, leaf in optimizer.params.named(f"{name}/").items()
        }

    def _frozen(self) -> set[str]:
        return {f"{name}/{key}" for name, each in self._optimizers.items() for key in each.frozen}

    def _set_frozen(self, names: Collection[str]) -> None:
        for name, each in self._optimizers.items():
            each.frozen = frozenset(key for key in each.params.names if f"{name}/{key}" in names)

    def _trained(self, values: dict[str, Any]) -> dict[str, Any]:
        frozen = self._frozen()
        return {name: value for name, value in values.items() if name not in frozen}

    def parameters(self) -> dict[str, Any]:
        return self._trained(self._every())

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        check_fit("parameter", values, self._every())
        for name, optimizer in self._optimizers.items():
            optimizer.params.take(f"{name}/", values)

    def recompute_gradients(self) -> None:
        super().recompute_gradients()

    def freeze(self, names: str | Iterable[str]) -> None:
        self._set_frozen(self._frozen().union(StepOptions.select(names, self._every())))

    def unfreeze(self, names: str | Iterable[str]) -> None:
        self._set_frozen(self._frozen().difference(StepOptions.select(names, self._every())))

    def _at_hand(self) -> dict[str, jax.Array]:
        if self._gradients is None:
            raise TreadleError("gradients exist only in transform_gradients and before_update")
        return self._gradients

    def gradients(self) -> dict[str, Any]:
        return self._trained(self._at_hand())

    def set_gradients(self, values: Mapping[str, Any]) -> None:
        gradients = self._at_hand()
        check_fit("gradient", values, gradients)
        self._gradients = gradients | {k: fitted(v, gradients[k]) for k, v in values.items()}

    @functools.cached_property
    def _hyperparameters(self) -> dict[str, dict[str, _hyperparameters.Hyperparameter]]:
        return _hyperparameters.find(self._optimizers)

    def hyperparameters(self) -> dict[str, Any]:
        named = StepOptions.hyperparameters(self._hyperparameters)
        return {name: each.get() for name, each in named.items()}

    def set_hyperparameter(self, name: str, value: Any) -> None:
        optimizer, key = StepOptions.locate(name, self._hyperparameters)
        self._hyperparameters[optimizer][key].set(name, value)

    def graph(self, value: Any) -> Graph:
        observation, sources = self._kept
        by_id = {id(r.value): sources.get(key) for key, r in (observation or {}).items()}
        roots = [by_id.get(id(x)) for x in (value if isinstance(value, list | tuple) else [value])]
        if None in roots:
            raise ConfigError(
                "this value has no graph: on JAX, only the loss and what the loss function "
                "reports have one, in a step taken under keep_graph_on_report"
            )
        return graph_of([root for root in roots if root], self.modules())

    def modules(self) -> Mapping[str, Any]:
        found = {
            path: node
            for name, tree in self._params.items()
            for path, node in subtrees(tree.whole(tree.leaves), name)
        }
        # An NNX model's parameters are only mappings: its modules are made in the loss.
        called = (each for programs in self._programs.values() for each in programs.modules.items())
        return found | {path: module for path, module in called if not callable(found.get(path))}

    @contextmanager
    def watch(self, filter: Callable[[Tag], bool]) -> Iterator[list[tuple[Tag, Any]]]:
        self._filters.append(filter)
        try:
            with super().watch(filter) as found:
                yield found
        finally:
            self._filters.remove(filter)

    def _wants(self, tag: Tag) -> bool:
        return any(accepts(tag) for accepts in self._filters)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        # Every evaluation gets the same keys, so a checkpoint evaluated again gives its score.
        count, self._count = self._count, _ISOLATED
        try:
            yield
        finally:
            self._count = count

    def attach(self, trainer: treadle.Trainer) -> None:
        super().attach(trainer)
        mesh = self._mesh
        if mesh is not None and mesh.spans:
            trainer.world = mesh.world
        elif type(trainer.world) is not treadle.World and trainer.world.size == 1:
            # A plain World is the user's own choice: separate runs.
            trainer.world = JaxWorld() if jax.process_count() > 1 else trainer.world

    def begin(self) -> None:
        assert self.trainer is not None
        world = self.trainer.world
        if self._mesh and self._mesh.spans and not world.sharded:
            raise ConfigError(
                "this mesh's processes train together through jax.distributed, but the trainer "
                "has been given another world: remove the mpi plugin"
            )
        apart = self._split or self.has_gradient_hooks or (world.size > 1 and not world.sharded)
        self._whole = not apart and self.batches_per_step == 1
        if world.size > 1:
            moments = [optimizer.state for optimizer in self._optimizers.values()]
            for tree in (*self._params.values(), self._state, *moments):
                tree.buffers = _ranks.broadcast(world, tree.buffers)
                if tree.fixed:
                    fixed = _ranks.broadcast(world, list(tree.fixed.values()))
                    self._take(tree, "", dict(zip(tree.fixed, fixed, strict=True)))
            [self._seed_key] = _ranks.broadcast(world, [self._seed_key])
        self._find_key()

    def _find_key(self) -> None:
        rank = self.trainer.world.rank if self.trainer and not self.trainer.world.sharded else 0
        self._key = jax.random.fold_in(self._seed_key, 2**32 - rank) if rank else self._seed_key

    def _model(self) -> list[tuple[str, Tree]]:
        """The trees in `state_dict()["model"]`, with the prefixes of their names."""
        alone = len(self._params) == 1
        trees = [("" if alone else f"{name}/", tree) for name, tree in self._params.items()]
        return [*trees, ("state:", self._state)]

    def _moments(self) -> list[tuple[str, Tree]]:
        return [(f"{name}/", optimizer.state) for name, optimizer in self._optimizers.items()]

    def _injected(self) -> dict[str, Any]:
        return {
            name: np.array(value)
            for prefix, tree in self._moments()
            for name, value in _hyperparameters.injected(tree, prefix).items()
        }

    def state_holds(self) -> Sequence[object]:
        return ()  # the user's code is only ever given copies

    def frozen(self) -> Sequence[str]:
        trained = [self._state, *(optimizer.params for optimizer in self._optimizers.values())]
        return [
            prefix + name
            for prefix, tree in self._model()
            for name in (*tree.fixed, *(() if tree in trained else tree.names))
        ]

    def state_dict(self) -> dict[str, Any]:
        now = self._injected()
        return {
            "model": _arrays(self._model()),
            "optimizers": _arrays(self._moments()),
            "as_built": [name for name in now if np.array_equal(now[name], self._built[name])],
            "key": self._seed_key,
            "keys_drawn": self._count,
        } | ({"frozen": sorted(frozen)} if (frozen := self._frozen()) else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        whole = "optimizers" in state
        check_saved("model", state["model"], _arrays(self._model()), cast=not whole)
        if whole:
            # What the run left as it was built follows the factory, so that an edit applies.
            built = {name: x for name, x in self._built.items() if name in state["as_built"]}
            saved = state["optimizers"] | built
            check_saved("optimizer", saved, _arrays(self._moments()), cast=True)
            for prefix, tree in self._moments():
                tree.take(prefix, saved)
            self._seed_key = fitted(make_key(state["key"]), self._seed_key)
            self._count = state["keys_drawn"]
            self._set_frozen(set(state.get("frozen", ())))
            self._find_key()
        for prefix, tree in self._model():
            self._take(tree, prefix, state["model"])

    def _take(self, tree: Tree, prefix: str, values: Mapping[str, Any]) -> None:
        tree.take(prefix, values)
        if tree.fixed:  # they are compiled in
            self._programs.clear()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_programs": {}, "_kept": (None, {})}


def _arrays(trees: list[tuple[str, Tree]]) -> dict[str, jax.Array]:
    return {
        prefix + name: array
        for prefix, tree in trees
        for name, array in (tree.named("") | tree.fixed).items()
    }


@jax.jit
def _copies(leaves: Leaves) -> Leaves:
    return [leaf.copy() for leaf in leaves]


def _check_parts(params: Any, optimizers: Any) -> None:
    if not isinstance(params, Mapping) or not isinstance(optimizers, Mapping):
        raise ConfigError(
            'JaxUpdater takes pytrees and optimizers by name: {"critic": params, ...} and '
            '{"critic": optax.adam(1e-3), ...}'
        )
    for name, optimizer in optimizers.items():
        if name not in params:
            raise ConfigError(
                f"the optimizer {name!r} has no parameters of that name; there are {list(params)}"
            )
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise ConfigError(
                "an optimizer must be one of optax's, such as optax.adam(1e-3) with its "
                f"arguments, not a {type(optimizer).__name__}"
            )
