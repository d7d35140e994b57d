import jax
import pytest

import treadle


@pytest.fixture(autouse=True)
def quick_compiles():
    """These tests compile hundreds of tiny programs, and run each a few times."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def train(tmp_path):
    """Runs an updater over some batches with hooks given by name, and gives each step's reports."""

    def run(updater, data, budget="1 epoch", **hooks):
        steps = []

        def plugin(**hooks):
            methods = {name: staticmethod(treadle.hookimpl(f)) for name, f in hooks.items()}
            return type("Plugin", (), methods)()

        trainer = treadle.Trainer(updater, data, budget, out=tmp_path)
        trainer.extend(plugin(on_report=lambda observation: steps.append(observation)), "keep")
        if hooks:
            trainer.extend(plugin(**hooks))
        trainer.run()
        return steps

    return run
