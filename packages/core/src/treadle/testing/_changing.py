"""The part of the conformance suite about the seams through which plugins change training."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.testing import assert_equal

import treadle
from treadle import SerialIterator, Trainer, Updater, World
from treadle.testing import _reference as ref
from treadle.testing._comparisons import (
    assert_close,
    assert_weights,
    check,
    model_of,
    on_host,
    refused,
    under_main,
)
from treadle.testing._reference import EngineCase, batches, dataset, descend, forward

_DATA = dataset(13)  # on two ranks, its tail leaves one of them a filler
_L1 = ("l1/weight", "l1/bias")


class ChangingTraining:
    standard: Callable[[EngineCase], Updater]
    _train: Callable[..., tuple[Trainer, list[Any]]]
    _noisy: Callable[..., tuple[Trainer, list[Any]]]

    def _in_every_way(self, expected: ref.Weights, **settings: Any) -> None:
        """Steps of four examples give these weights: whole, accumulated, and over two ranks too."""

        def train(world: World, accumulate: int) -> Trainer:
            data = SerialIterator(_DATA, 4 // accumulate // world.size)
            return self._train(data, world=world, accumulate=accumulate, **settings)[0]

        for accumulate in (1, 2):
            assert_weights(train(World(), accumulate), expected)
        first, second = ref.on_ranks(2, lambda world: train(world, 2))
        assert_equal(model_of(second), model_of(first), "the ranks have drifted apart")
        assert_weights(first, expected)

    def test_the_transformed_batch_is_the_one_trained_on(self) -> None:
        def mirrored(batch: Any) -> Any:
            x, y, mask = batch
            return np.concatenate([x, -x]), np.concatenate([y, 2 * y]), np.concatenate([mask, mask])

        expected, _ = descend([mirrored(batch) for batch in batches(_DATA, 4)])
        self._in_every_way(expected, transform_batch=mirrored)

    def test_a_frozen_parameter_keeps_its_value_and_its_momentum(self) -> None:
        def switch(trainer: Trainer) -> None:
            updater = trainer.updater
            if trainer.iteration == 1:
                updater.freeze(["main/l1", "*2/bias"])
                updater.unfreeze("main/l2/bias")
                assert_equal(sorted(updater.parameters()), ["main/l2/bias", "main/l2/weight"])
            elif trainer.iteration == 3:
                updater.unfreeze("*")

        steps = iter(range(4))

        def change(gradients: ref.Weights) -> ref.Weights:
            frozen = _L1 if next(steps) in (1, 2) else ()
            return ref.clipped({k: g for k, g in gradients.items() if k not in frozen}, 0.5)

        self._in_every_way(descend(batches(_DATA, 4), change)[0], before_step=switch, clip_norm=0.5)
        with refused("main/l3"):
            self.standard(EngineCase()).freeze(["main/l1", "main/l3"])

    def test_freezing_applies_to_the_update_at_hand_and_a_resume_keeps_it(self) -> None:
        def switch(trainer: Trainer) -> None:
            updater = trainer.updater
            gradients = updater.gradients()
            if trainer.iteration == 1:
                updater.freeze("main/l1/*")
                updater.set_gradients(gradients)
                assert_equal(sorted(updater.gradients()), ["main/l2/bias", "main/l2/weight"])
            elif trainer.iteration == 4:
                updater.unfreeze("main/l1/bias")

        states = []
        whole, _ = self._noisy(
            transform_gradients=switch,
            after_iteration=lambda trainer: states.append(ref.stored(trainer.state_dict())),
        )
        name = next(name for name, value in model_of(whole).items() if value.shape == (3, 5))
        assert_equal(model_of(whole)[name], on_host(states[0]["updater"]["model"])[name])
        resumed, _ = self._noisy(
            1,
            transform_gradients=switch,
            restore=lambda trainer: trainer.load_state_dict(states[2]),
        )
        assert_equal(model_of(resumed), model_of(whole))
        whole.updater.load_state_dict(states[0]["updater"])
        assert_equal(len(whole.updater.parameters()), 4, "an earlier state did not unfreeze them")

    def test_recomputed_gradients_are_those_at_the_weights_as_they_are(self) -> None:
        def ascend(trainer: Trainer) -> None:
            updater = trainer.updater
            here, gradients = on_host(updater.parameters()), on_host(updater.gradients())
            updater.set_parameters({name: here[name] + 0.25 * gradients[name] for name in here})
            updater.recompute_gradients()
            updater.set_parameters(here)

        weights = ref.initial()
        velocity: dict[str, Any] = dict.fromkeys(weights, 0.0)
        for batch in batches(_DATA, 4):
            ahead = {k: weights[k] + 0.25 * g for k, g in forward(weights, batch).gradients.items()}
            for name, gradient in forward(ahead, batch).gradients.items():
                velocity[name] = ref.MOMENTUM * velocity[name] + gradient
                weights[name] = weights[name] - ref.LR * velocity[name]
        self._in_every_way(weights, transform_gradients=ascend)

    def test_recomputing_repeats_the_draws_and_leaves_no_trace(self) -> None:
        def there_and_back(trainer: Trainer) -> None:
            updater = trainer.updater
            here, gradients = on_host(updater.parameters()), on_host(updater.gradients())
            with updater.watch(lambda tag: tag.role == "tagged") as found:
                updater.set_parameters(under_main(ref.initial(1)))
                updater.recompute_gradients()
                updater.set_parameters(here)
                updater.recompute_gradients()
            check(not found, "a probe saw the second pass")
            assert_close(on_host(updater.gradients()), gradients)

        def train(hook: Callable[[Trainer], None]) -> Any:
            treadle.seed(0)
            updater = self.standard(EngineCase(noisy=True, options={"accumulate": 2}))
            trainer, reports = self._train(batches(_DATA, 2), updater, transform_gradients=hook)
            return model_of(trainer), reports

        assert_equal(train(there_and_back), train(lambda trainer: None))
