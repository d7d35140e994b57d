"""The shipped conformance suite, on all three engines."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import treadle
import treadle_jax
import treadle_numpy as tn
import treadle_torch
from treadle.testing import EngineConformance
from treadle_numpy import functions as F


def layer_weights(case, name):
    return {key: case.weights[f"{name}/{key}"] for key in ("weight", "bias")}


def finish(case, output, y, mask, observer):
    treadle.report({"size": (output**2).mean()}, observer)
    return case.finish((output - y) ** 2 * mask / mask.sum())


class NumpyLayer(tn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.weight, self.bias = tn.Parameter(weight.copy()), tn.Parameter(bias.copy())

    def forward(self, x):
        return x @ self.weight + self.bias


class NumpyNet(tn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.l1, self.l2 = (NumpyLayer(**layer_weights(case, name)) for name in ("l1", "l2"))
        if case.noisy:
            self.running, self.dropout = tn.Buffer(np.zeros(5, "float32")), tn.Dropout(0.5)

    def forward(self, x, y, mask):
        hidden = treadle.tag(F.tanh(self.l1(x)), "hidden")
        if self.case.noisy and treadle.config.train:
            self.running.data[...] = 0.5 * self.running.data + 0.5 * hidden.data.mean(0)
            hidden = self.dropout(hidden)
        elif self.case.noisy:
            hidden = hidden - self.running.data
        return finish(self.case, self.l2(hidden), y, mask, self.l2)


class TestNumpy(EngineConformance):
    def standard(self, case):
        optimizer = tn.SGD(lr=case.lr, momentum=case.momentum)
        return tn.StandardUpdater(NumpyNet(case), optimizer, **case.options)

    def custom(self, case):
        net = NumpyNet(case)

        class InTurn(tn.NumpyUpdater):
            def update(self, batch):
                self.step("l1", net(*batch))
                self.step("l2", net(*batch))

        modules = {"l1": net.l1, "l2": net.l2}
        return InTurn(modules, {n: tn.SGD(lr=case.lr, momentum=case.momentum) for n in modules})


class TorchLayer(torch.nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.weight, self.bias = (torch.nn.Parameter(torch.tensor(x)) for x in (weight, bias))

    def forward(self, x):
        return x @ self.weight + self.bias


class TorchNet(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.l1, self.l2 = (TorchLayer(**layer_weights(case, name)) for name in ("l1", "l2"))
        if case.noisy:
            self.register_buffer("running", torch.zeros(5))

    def forward(self, x, y, mask):
        hidden = treadle.tag(torch.tanh(self.l1(x)), "hidden")
        if self.case.noisy and self.training:
            self.running.lerp_(hidden.detach().mean(0), 0.5)
            hidden = torch.nn.functional.dropout(hidden, 0.5)
        elif self.case.noisy:
            hidden = hidden - self.running
        return finish(self.case, self.l2(hidden), y, mask, self.l2)


class TestTorch(EngineConformance):
    device = "cpu"

    def standard(self, case):
        net = TorchNet(case)
        optimizer = torch.optim.SGD(net.parameters(), case.lr, case.momentum)
        return treadle_torch.StandardUpdater(net, optimizer, device=self.device, **case.options)

    def custom(self, case):
        net = TorchNet(case)

        class InTurn(treadle_torch.TorchUpdater):
            def update(self, batch):
                self.step("l1", net(*self.to_device(batch)))
                self.step("l2", net(*self.to_device(batch)))

        modules = {"l1": net.l1, "l2": net.l2}
        sgd = {
            n: torch.optim.SGD(m.parameters(), case.lr, case.momentum) for n, m in modules.items()
        }
        return InTurn(modules, sgd, device=self.device)


@pytest.mark.gpu
class TestCuda(TestTorch):
    device = "cuda"


def jax_layer(params, name, x):
    with jax.named_scope(name):
        return x @ params[name]["weight"] + params[name]["bias"]


class TestJax(EngineConformance):
    @pytest.fixture(autouse=True)
    def quick_compiles(self):
        jax.config.update("jax_disable_most_optimizations", True)
        yield
        jax.config.update("jax_disable_most_optimizations", False)

    def parts(self, case):
        def loss(params, running, batch, key):
            x, y, mask = batch
            hidden = treadle.tag(jnp.tanh(jax_layer(params, "l1", x)), "hidden")
            if case.noisy and treadle.config.train:
                running = 0.5 * running + 0.5 * hidden.mean(0)
                hidden = hidden * jax.random.bernoulli(key, 0.5, hidden.shape) * 2
            elif case.noisy:
                hidden = hidden - running
            return finish(case, jax_layer(params, "l2", hidden), y, mask, params["l2"]), running

        def stateless(params, batch, key):
            return loss(params, None, batch, key)[0]

        params = {name: layer_weights(case, name) for name in ("l1", "l2")}
        sgd = optax.inject_hyperparams(optax.sgd)(case.lr, case.momentum)
        return loss if case.noisy else stateless, params, sgd

    def standard(self, case):
        state = jnp.zeros(5) if case.noisy else None
        return treadle_jax.StandardUpdater(*self.parts(case), state=state, **case.options)

    def custom(self, case):
        loss, params, sgd = self.parts(case)

        class InTurn(treadle_jax.JaxUpdater):
            def update(self, batch):
                self.step("l1", loss, batch)
                self.step("l2", loss, batch)

        return InTurn(params, {"l1": sgd, "l2": sgd})


def unweighted(self, batch):
    return ((part, 1) for part, _ in treadle.Updater.micro_batches(self, batch))


def forgets_the_optimizer(self, state):
    tn.StandardUpdater.load_state_dict(self, {"model": state["model"]})


@pytest.mark.parametrize(
    ("method", "fault", "test"),
    [
        ("micro_batches", unweighted, "accumulating_equals_a_larger_batch_with_a_short_tail_too"),
        ("load_state_dict", forgets_the_optimizer, "a_resume_is_exact_from_every_step"),
        (
            "gradient_hooks",
            lambda self: treadle.Updater.gradient_hooks(self) or True,
            "a_skipped_update_leaves_the_weights_and_the_optimizer",
        ),
        ("offer", lambda *_: None, "watch_gives_the_inner_values_that_its_filter_accepts"),
        ("set_gradients", lambda *_: None, "changed_gradients_are_the_ones_clipped_and_applied"),
    ],
)
def test_the_suite_fails_a_faulty_engine(method, fault, test):
    class Faulty(TestNumpy):
        def standard(self, case):
            updater = super().standard(case)
            setattr(updater, method, fault.__get__(updater))
            return updater

    with pytest.raises(AssertionError):
        getattr(Faulty(), f"test_{test}")()


def test_the_suite_is_imported_only_on_request_and_brings_no_runner_or_framework():
    code = (
        "import sys, treadle; assert 'treadle.testing' not in sys.modules; import treadle.testing;"
        "assert not {'pytest', 'torch', 'jax', 'treadle_numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
