import functools
from dataclasses import dataclass, field

import pytest
from core_parts import Noting, plugin

from treadle import ConfigError, Trainer, TreadleWarning, hookimpl, hookspec


def run(*plugins):
    trainer = Trainer(Noting(), [5], "1 epoch")
    for number, each in enumerate(plugins):
        trainer.extend(each, f"p{number}")
    trainer.run()
    return trainer


@dataclass
class CountSteps:
    steps: list = field(default_factory=list)

    @hookimpl
    def after_step(self, batch):
        self.steps.append(batch)


def test_equal_plugins_both_run():
    one, two = CountSteps(), CountSteps()
    trainer = run(one, two)
    assert one.steps == two.steps == [5]
    assert trainer.name_of(two) == "p1"


def test_plugins_run_in_the_order_listed():
    order = []
    run(*(plugin(after_step=lambda i=i: order.append(i)) for i in range(3)))
    assert order == [0, 1, 2]


def test_a_hook_takes_its_arguments_in_any_order_or_by_keyword():
    seen = []
    run(
        plugin(after_step=lambda batch, trainer: seen.append((batch, trainer.iteration))),
        plugin(after_step=lambda *, batch=None: seen.append(batch)),
    )
    assert seen == [(5, 1), 5]


def test_an_override_keeps_the_mark():
    class Doubling(CountSteps):
        def after_step(self, batch):
            self.steps.append(2 * batch)

    assert run(Doubling()).plugins["p0"].steps == [10]


def test_default_names_are_kebab_case_and_may_not_repeat():
    trainer = Trainer(Noting(), [1], plugins=[CountSteps(), type("LRFinder", (CountSteps,), {})()])
    assert list(trainer.plugins) == ["count-steps", "lr-finder"]
    with pytest.raises(ConfigError, match="already a plugin named 'count-steps'"):
        trainer.extend(CountSteps())


def marked(**options):
    return type("Marked", (), {"after_step": hookimpl(**options)(lambda self: None)})()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (CountSteps, r"write CountSteps\(\)"),
        (object(), "has no hooks"),
        (marked(tryfirst=True), "hooks are phases"),
        (marked(trylast=True), "hooks are phases"),
        (marked(wrapper=True), "hooks are phases"),
        (plugin(after_step=lambda: (yield)), "no yield"),
        (plugin(after_stpe=lambda: None), "Did you mean 'after_step'.*newer Treadle"),
        (plugin(after_step=lambda bacth: None), "Did you mean 'batch'.*newer Treadle"),
        (type("Half", (CountSteps,), {"state_dict": dict})(), "both state_dict and load"),
    ],
)
def test_a_wrong_plugin_is_refused_before_the_first_step(wrong, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        run(wrong)
    assert not list(tmp_path.iterdir())


def test_a_forgotten_mark_draws_a_warning():
    with pytest.warns(TreadleWarning, match="on_log lacks @treadle.hookimpl"):
        run(type("Forgetful", (CountSteps,), {"on_log": lambda self: None})())


def test_a_mark_that_pluggy_cannot_see_draws_a_warning():
    cached = hookimpl(functools.cache(lambda self: None))
    with pytest.warns(TreadleWarning, match="on_log is not a plain function"):
        run(type("Cached", (CountSteps,), {"on_log": cached})())


class Specs:
    @hookspec
    def poll_vote(self, trainer, question): ...


class Poll:
    hookspecs = Specs

    @hookimpl
    def after_step(self, trainer):
        self.votes = trainer.hook.poll_vote(trainer=trainer, question="?")


class Voter:
    @hookimpl(optionalhook=True)
    def poll_vote(self, question):
        return question + "!"


def test_a_plugins_own_hook_reaches_those_that_implement_it():
    assert run(Voter(), Poll(), Poll(), Voter()).plugins["p1"].votes == ["?!", "?!"]
    assert run(Voter()).iteration == 1
    with pytest.raises(ConfigError, match="begins with 'survey_'"):
        run(type("Survey", (), {"hookspecs": [Specs]})())
