"""What every engine must do, as tests that an engine's own test suite inherits."""

import itertools
import tempfile
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.testing import assert_allclose, assert_equal

import treadle
from treadle import SerialIterator, Trainer, Updater, World, arrays
from treadle.testing import _reference as ref
from treadle.testing._changing import ChangingTraining
from treadle.testing._comparisons import (
    assert_close,
    assert_weights,
    check,
    joined,
    model_of,
    on_host,
    refused,
    reports_of,
    tokens,
    under_main,
)
from treadle.testing._reference import EngineCase, batches, dataset, descend, forward, plugin

_HOOKS = {"restore", "before_step", "transform_gradients", "before_update", "after_step"}
_HOOKS |= {"transform_batch", "on_report", "after_iteration"}
DATA = batches(dataset(12), 4)


class EngineConformance(ChangingTraining):
    """The tests that every engine must pass. Subclass it, and write `standard` and `custom`.

    Example:
        With those two methods filled in, pytest collects and runs the inherited tests:

        >>> class TestMyEngine(EngineConformance):
        ...     def standard(self, case): ...
        ...     def custom(self, case): ...
        >>> hasattr(TestMyEngine, "test_steps_are_sgd_with_momentum")
        True
    """

    def standard(self, case: EngineCase) -> Updater:
        """Return the engine's standard updater, for a network with the layers l1 and l2.

        A layer computes `x @ weight + bias`. The optimizer is SGD with `case.lr` and
        `case.momentum`. For a batch `(x, y, mask)` of NumPy arrays, the loss is:

            hidden = treadle.tag(tanh(l1(x)), "hidden")
            if case.noisy:
                if training:
                    running = 0.5 * running + 0.5 * hidden.mean(0)  # a buffer, 5 zeros at first
                    hidden = dropout(hidden, 0.5)
                else:
                    hidden = hidden - running
            output = l2(hidden)
            treadle.report({"size": (output**2).mean()}, l2)
            return case.finish((output - y) ** 2 * mask / mask.sum())

        Args:
            case: The weights, and the options to pass to the updater.
        """
        raise NotImplementedError

    def custom(self, case: EngineCase) -> Updater:
        """Return an updater with a custom step, whose top modules are l1 and l2.

        Each module has an optimizer of the same name. `update` first steps "l1" on the loss. It
        then computes the loss again and steps "l2".

        Args:
            case: The weights. It is not noisy, and has no options.
        """
        raise NotImplementedError

    def _train(
        self, data: Any = DATA, updater: Updater | None = None, **settings: Any
    ) -> tuple[Trainer, list[dict[str, tuple[Any, float]]]]:
        """A finished run and each step's reports. `settings` are hooks, a budget and options."""
        hooks = {name: settings.pop(name) for name in list(settings) if name in _HOOKS}
        budget, world = settings.pop("budget", "1 epoch"), settings.pop("world", None)
        reports: list[dict[str, tuple[Any, float]]] = []
        keep = plugin(on_report=lambda observation: reports.append(reports_of(observation)))
        with tempfile.TemporaryDirectory() as out:
            updater = updater or self.standard(EngineCase(options=settings))
            trainer = Trainer(updater, data, budget, out=out, plugins=[keep])
            if hooks:
                trainer.extend(plugin(**hooks), "under-test")
            trainer.world = world or trainer.world
            trainer.run()
        return trainer, reports

    def _noisy(self, seed: int = 0, **settings: Any) -> tuple[Trainer, list[Any]]:
        treadle.seed(seed)
        updater = self.standard(EngineCase(ref.initial(seed), noisy=True))
        data = SerialIterator(dataset(10), 4, shuffle=True)
        return self._train(data, updater, **{"budget": "2 epochs", **settings})

    # Steps.

    def test_steps_are_sgd_with_momentum(self) -> None:
        assert_weights(self._train()[0], descend(DATA)[0])

    def test_reports_have_their_observers_path_and_the_batchs_weight(self) -> None:
        data = batches(dataset(10), 4)
        for step, expected, count in zip(
            self._train(data)[1], descend(data)[1], (4, 4, 2), strict=True
        ):
            assert_close(
                step, {"main/loss": (expected.loss, count), "main/l2/size": (expected.size, count)}
            )

    def test_accumulating_equals_a_larger_batch_with_a_short_tail_too(self) -> None:
        trainer, reports = self._train(batches(dataset(15), 3)[:4] + DATA[:1], accumulate=3)
        whole = batches(dataset(15), 9)[0], joined(batches(dataset(15), 3)[3], DATA[0])
        weights, passes = descend(whole)
        assert_weights(trainer, weights)
        assert_close(
            reports[1], {"main/loss": (passes[1].loss, 7), "main/l2/size": (passes[1].size, 7)}
        )

    def test_weight_makes_accumulation_right_for_a_loss_per_token(self) -> None:
        data = dataset(14, masked=True)
        trainer, reports = self._train(batches(data, 2), accumulate=3, weight=tokens)
        weights, passes = descend(batches(data, 6))
        assert_weights(trainer, weights)
        assert_allclose(reports[0]["main/loss"], (passes[0].loss, data[2][:6].sum()), rtol=1e-5)

    def test_a_batch_of_nothing_but_padding_counts_for_nothing(self) -> None:
        padding = (*DATA[1][:2], np.zeros_like(DATA[1][2]))
        with np.errstate(all="ignore"):
            data = [DATA[0], padding, padding, padding, padding, DATA[2]]
            trainer, _ = self._train(data, accumulate=2, weight=tokens)
        assert_weights(trainer, descend([DATA[0], DATA[2]])[0])

    def test_clip_norm_limits_the_joint_norm_and_leaves_smaller_ones(self) -> None:
        for limit in (0.1, 100.0):
            expected, _ = descend(DATA, lambda g, limit=limit: ref.clipped(g, limit))  # type: ignore[misc]
            assert_weights(self._train(clip_norm=limit)[0], expected)

    def test_a_missing_or_unreduced_loss_is_named_by_the_first_step(self) -> None:
        for finish, words in ((lambda terms: None, "None"), (lambda terms: terms, "(4, 2)")):
            with refused(words):
                self._train(updater=self.standard(EngineCase(finish=finish)))

    def test_bad_options_are_refused_by_name(self) -> None:
        for name, value in (("accumulate", 0), ("clip_norm", -1), ("weight", 3)):
            with refused(name):
                Trainer(self.standard(EngineCase(options={name: value})), [])

    # Parameters, gradients and hyperparameters.

    def test_parameters_are_set_by_name_from_copies(self) -> None:
        updater, new = self.standard(EngineCase()), ref.initial(1)
        updater.set_parameters({"main/l1/bias": new["l1/bias"]})
        expected = ref.initial() | {"l1/bias": new["l1/bias"].copy()}
        new["l1/bias"][:] = 0
        assert_equal(on_host(updater.parameters()), under_main(expected))
        with refused("main/l1/bais"):
            updater.set_parameters({"main/l1/bais": new["l1/bias"]})
        with refused("main/l1/bias"):
            updater.set_parameters({"main/l1/bias": new["l2/bias"]})

    def test_copies_outlive_later_steps_even_when_they_are_set_back(self) -> None:
        updater = self.standard(EngineCase())
        kept = {name: arrays.copy(value) for name, value in updater.parameters().items()}
        for _ in range(2):
            self._train(updater=updater)
            updater.set_parameters(kept)
        assert_equal(on_host(kept), under_main(ref.initial()))

    def test_gradient_hooks_see_whole_unclipped_gradients_once_a_step(self) -> None:
        seen = []
        self._train(
            batches(dataset(12), 2),
            before_update=lambda trainer: seen.append(on_host(trainer.updater.gradients())),
            accumulate=2,
            clip_norm=0.1,
        )
        passes = descend(DATA, lambda gradients: ref.clipped(gradients, 0.1))[1]
        for gradients, expected in zip(seen, passes, strict=True):
            assert_close(gradients, under_main(expected.gradients))

    def test_changed_gradients_are_the_ones_clipped_and_applied(self) -> None:
        def transform(trainer: Trainer) -> None:
            tripled = trainer.updater.gradients()["main/l1/weight"] * 3
            trainer.updater.set_gradients({"main/l1/weight": tripled, "main/l2/bias": np.ones(2)})

        def change(g: ref.Weights) -> ref.Weights:
            return ref.clipped(g | {"l1/weight": g["l1/weight"] * 3, "l2/bias": np.ones(2)}, 1)

        trainer, _ = self._train(transform_gradients=transform, clip_norm=1.0)
        assert_weights(trainer, descend(DATA, change)[0])

    def test_a_skipped_update_leaves_the_weights_and_the_optimizer(self) -> None:
        trainer, _ = self._train(
            before_update=lambda trainer: trainer.iteration == 1 and trainer.skip_update()
        )
        assert_weights(trainer, descend([DATA[0], DATA[2]])[0])

    def test_the_rate_is_lr_and_a_new_one_applies_at_once(self) -> None:
        updater = self.standard(EngineCase(lr=0.5))
        assert_equal(updater.hyperparameters()["lr"], 0.5)
        self._train(
            updater=updater,
            before_step=lambda trainer: trainer.updater.set_hyperparameter("lr", ref.LR),
        )
        assert_equal(updater.hyperparameters()["lr"], ref.LR)
        assert_close(on_host(updater.parameters()), under_main(descend(DATA)[0]))
        with refused("rl"):
            updater.set_hyperparameter("rl", 1.0)

    def test_a_custom_step_has_the_whole_seam_for_each_optimizer(self) -> None:
        updater, seen = self.custom(EngineCase(momentum=0.0)), []
        updater.set_hyperparameter("l2/lr", 2 * ref.LR)
        self._train(
            DATA[:1], updater, before_update=lambda: seen.append(on_host(updater.gradients()))
        )
        weights = ref.initial()
        for layer, rate, gradients in zip(("l1", "l2"), (ref.LR, 2 * ref.LR), seen, strict=True):
            own = {k: g for k, g in forward(weights, DATA[0]).gradients.items() if k[:2] == layer}
            assert_close(gradients, own)
            weights |= {name: weights[name] - rate * gradient for name, gradient in own.items()}
        fresh = self.custom(EngineCase(momentum=0.0))
        fresh.load_state_dict(ref.stored(updater.state_dict()))
        assert_close(on_host(fresh.parameters()), weights)

    # State.

    def test_a_seed_decides_the_draws_and_each_step_has_its_own(self) -> None:
        def losses(seed: int) -> list[float]:
            treadle.seed(seed)
            updater = self.standard(EngineCase(noisy=True, lr=0.0))
            return [float(step["main/loss"][0]) for step in self._train(DATA[:1] * 3, updater)[1]]

        assert_equal(losses(0), losses(0))
        assert_equal(len({*losses(0), *losses(1)}), 6, "two steps drew the same dropout mask")

    def test_a_resume_is_exact_from_every_step(self) -> None:
        states = []
        whole, reports = self._noisy(
            after_iteration=lambda trainer: states.append(ref.stored(trainer.state_dict()))
        )
        for step, state in enumerate(states, 1):
            resumed, rest = self._noisy(1, restore=lambda trainer: trainer.load_state_dict(state))  # noqa: B023
            assert_equal(model_of(resumed), model_of(whole), f"resumed at step {step}")
            assert_equal(rest, reports[step:], f"resumed at step {step}")

    def test_the_model_loads_alone_and_a_mismatch_names_its_path(self) -> None:
        trained, _ = self._noisy()
        model, fresh = model_of(trained), self.standard(EngineCase(noisy=True))
        assert_equal(len(model), 5, "the model's state is four parameters and a buffer")
        fresh.load_state_dict({"model": ref.stored(trained.updater.state_dict()["model"])})
        assert_equal(on_host(fresh.state_dict()["model"]), model)
        name = next(name for name, value in model.items() if value.shape == (3, 5))
        with refused(name):
            fresh.load_state_dict({"model": model | {name: np.zeros((3, 6), "float32")}})
        with refused(name):
            fresh.load_state_dict({"model": {k: v for k, v in model.items() if k != name}})

    # Observing.

    def test_evaluation_has_no_dropout_and_uses_the_running_mean(self) -> None:
        trainer, _ = self._train(DATA[:1], self.standard(EngineCase(noisy=True)))
        with trainer.prepared(), trainer.isolated():
            seen = reports_of(trainer.observe(DATA[1], "test"))
        weights = {
            k.removeprefix("main/"): v for k, v in on_host(trainer.updater.parameters()).items()
        }
        weights["l2/bias"] -= (
            forward(ref.initial(), DATA[0]).hidden.mean(0) / 2 @ weights["l2/weight"]
        )
        done = forward(weights, DATA[1])
        assert_close(seen, {"test/main/loss": (done.loss, 4), "test/main/l2/size": (done.size, 4)})

    def test_evaluating_drawing_and_saving_change_nothing(self) -> None:
        def look(trainer: Trainer, observation: Any) -> None:
            trainer.updater.graph(observation["main/loss"].value)
            with trainer.isolated():
                trainer.observe(DATA[0], "test")
            trainer.state_dict()

        plain, reports = self._noisy()
        with treadle.using_config("keep_graph_on_report", True):
            observed, seen = self._noisy(on_report=look)
        assert_equal((model_of(observed), seen), (model_of(plain), reports))

    def test_watching_values_and_gradients_changes_nothing_beyond_rounding(self) -> None:
        stack = ExitStack()
        observed, _ = self._noisy(
            before_step=lambda trainer: stack.enter_context(trainer.updater.watch(bool)) and None,
            before_update=lambda trainer: trainer.updater.gradients() and None,
            after_step=lambda: stack.close(),
        )
        assert_close(model_of(observed), model_of(self._noisy()[0]))

    def test_watch_gives_the_inner_values_that_its_filter_accepts(self) -> None:
        updater = self.standard(EngineCase())
        with (
            updater.watch(lambda tag: tag.path == "main/l1") as layer,
            updater.watch(lambda tag: tag.role == "tagged") as tagged,
        ):
            self._train(DATA[:1], updater)
        weights, (done,) = descend(DATA[:1])
        self._train(DATA[1:], updater)  # neither adds to the lists, nor changes what they hold
        assert_equal(len(layer), 4, f"l1 showed {[tag for tag, _ in layer]}")
        expected = {"input": DATA[0][0], "output": done.l1}
        expected |= {"weight": weights["l1/weight"], "bias": weights["l1/bias"]}
        assert_close(on_host({tag.role: value for tag, value in layer}), expected)
        assert_equal([(tag.path, tag.name) for tag, _ in tagged], [("main", "hidden")])
        assert_close(on_host({"hidden": tagged[0][1]}), {"hidden": done.hidden})

    def _graphs(self, key: str, updater: Updater) -> list[treadle.Graph]:
        graphs = []
        with treadle.using_config("keep_graph_on_report", True):
            self._train(
                DATA + DATA[:1],
                updater,
                on_report=lambda observation: graphs.append(updater.graph(observation[key].value)),
            )
        return graphs

    def test_the_graph_has_operations_shapes_dtypes_and_names(self) -> None:
        for key, accumulate in itertools.product(("main/loss", "main/l2/size"), (1, 2)):
            updater = self.standard(EngineCase(options={"accumulate": accumulate}))
            graph, again, *_ = self._graphs(key, updater)
            assert_equal(list(graph.nodes), list(again.nodes), "two steps' graphs differ")
            nodes = graph.nodes
            for place, node in enumerate(nodes):
                kinds = {nodes[i].kind == "operation" for i in node.inputs if i < place}
                allowed = {"operation": [{False}, set()], "value": [{True}]}.get(node.kind, [set()])
                check(kinds in allowed and max(node.inputs, default=-1) < place, f"{node}'s inputs")
                check(node.name if node.kind == "operation" else node.dtype, f"{node} is bare")
            found = {n.name: (n.shape, n.dtype) for n in nodes if n.kind == "parameter"}
            assert_equal(found, {f"main/{k}": (s, "float32") for k, s in ref.SHAPES.items()})
            assert_equal([nodes[root].shape for root in graph.roots], [()])
            operations = [node for node in nodes if node.kind == "operation"]
            check(any("tanh" in n.name.lower() for n in operations), f"no tanh in {operations}")
            check({"main/l1", "main/l2"} <= {n.scope for n in operations}, "a layer has no scope")
            check(any(n[::3] == ("input", (4, 3)) and n.name for n in nodes), "x is no named input")

    def test_the_graph_takes_no_second_forward_pass(self) -> None:
        def counting(calls: list[None]) -> Updater:
            def finish(terms: Any) -> Any:
                calls.append(None)
                return terms.sum()

            return self.standard(EngineCase(finish=finish))

        plain: list[None] = []
        drawn: list[None] = []
        self._train(DATA + DATA[:1], counting(plain))
        self._graphs("main/loss", counting(drawn))
        assert_equal(len(drawn), len(plain))

    def test_a_value_reported_without_its_graph_is_refused(self) -> None:
        with refused("graph"):
            self._train(
                on_report=lambda trainer, observation: trainer.updater.graph(
                    observation["main/loss"].value
                )
            )

    def test_arrays_are_reduced_stacked_and_stored(self) -> None:
        template = self.standard(EngineCase()).parameters()["main/l1/weight"]
        value = arrays.like(np.array([[3.0, 0.0], [-4.0, 0.0]]), template)
        expected = {"sum": -1, "mean": -0.25, "std": 6.1875**0.5, "min": -4, "max": 3, "norm": 5}
        expected |= {"zeros": 2, "nonfinite": 0}
        assert_close(on_host({how: arrays.reduce(value, how) for how in expected}), expected)
        broken = arrays.like(np.array([np.nan, np.inf, 1]), template)
        assert_equal(arrays.to_host(arrays.reduce(broken, "nonfinite")), 2)
        assert_equal(arrays.to_host(arrays.stack([broken, broken])), [[np.nan, np.inf, 1]] * 2)
        back = ref.stored(value)
        assert_equal((type(back), back.dtype), (type(template), template.dtype))
        assert_equal(arrays.to_host(back), [[3, 0], [-4, 0]])

    # Several ranks.

    def test_ranks_start_from_rank_0s_weights_and_equal_one_larger_batch(self) -> None:
        for count, options in ((11, {}), (9, {}), (13, {"accumulate": 2, "weight": tokens})):
            data = dataset(count, masked="weight" in options)
            size = 2 // options.get("accumulate", 1)  # type: ignore[operator]

            def train(
                world: World, data: Any = data, size: int = size, options: Any = options
            ) -> Any:
                updater = self.standard(EngineCase(ref.initial(world.rank), options=options))
                return self._train(SerialIterator(data, size), updater, world=world)[0]

            first, second = ref.on_ranks(2, train)
            assert_equal(model_of(second), model_of(first), "the ranks have drifted apart")
            assert_weights(first, descend(batches(data, 4))[0])

    def test_ranks_agree_on_their_buffers(self) -> None:
        def train(world: World) -> Trainer:
            updater = self.standard(EngineCase(noisy=True))
            return self._train(SerialIterator(dataset(9), 2), updater, world=world)[0]

        first, second = ref.on_ranks(2, train)
        assert_equal(model_of(second), model_of(first))
