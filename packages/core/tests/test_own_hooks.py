"""`trainer.hook` is pluggy's, and a plugin's own hooks get all of pluggy."""

import pickle

import pluggy
import pytest
from core_parts import Noting

from treadle import ConfigError, Trainer, hookimpl, hookspec


class Specs:
    @hookspec
    def poll_vote(self, question): ...

    @hookspec(firstresult=True)
    def poll_decide(self): ...

    @hookspec(historic=True)
    def poll_opened(self, question): ...

    @hookspec
    def poll_count(self, *, base, step=1): ...


class Poll:
    hookspecs = Specs


def implementing(name, function, **options):
    marked = hookimpl(optionalhook=True, specname=name, **options)(function)
    return type("Voter", (), {"method": staticmethod(marked)})()


def trainer_of(*plugins):
    trainer = Trainer(Noting(), [5], "1 epoch")
    for number, each in enumerate(plugins):
        trainer.extend(each, f"p{number}")
    return trainer


def test_the_relay_and_its_callers_are_pluggys():
    hook = trainer_of(implementing("poll_vote", lambda question: question), Poll()).hook
    assert isinstance(hook, pluggy.HookRelay) and isinstance(hook.after_step, pluggy.HookCaller)
    (found,) = hook.poll_vote.get_hookimpls()
    assert (found.plugin_name, found.argnames) == ("p0", ("question",))
    assert hook.poll_vote.call_extra([lambda: "extra"], {"question": "?"}) == ["extra", "?"]
    assert hook.poll_vote and not hook.after_step


def test_priorities_and_wrappers_apply_and_the_rest_keep_the_listed_order():
    def wrapper():
        return [*(yield), "wrapped"]

    def old_wrapper():
        (yield).get_result().append("old")

    votes = {"a": {"trylast": True}, "b": {}, "c": {"tryfirst": True}, "d": {}}
    voters = [implementing("poll_vote", lambda v=v: v, **options) for v, options in votes.items()]
    outer = implementing("poll_vote", wrapper, wrapper=True)
    inner = implementing("poll_vote", old_wrapper, hookwrapper=True)
    hook = trainer_of(*voters, outer, Poll(), inner).hook
    assert hook.poll_vote(question="?") == ["c", "b", "d", "a", "old", "wrapped"]
    assert hook.poll_vote.plugins == ["p4", "p6", "p2", "p1", "p3", "p0"]


def test_the_first_result_is_of_the_first_plugin_listed_that_has_one():
    voters = [implementing("poll_decide", lambda v=v: v) for v in (None, "b", "c")]
    assert trainer_of(Poll(), *voters).hook.poll_decide() == "b"


def test_a_historic_call_reaches_a_plugin_that_is_added_later_and_each_plugin_once():
    heard = []
    trainer = trainer_of(Poll(), implementing("poll_opened", lambda question: f"early {question}"))
    trainer.hook.poll_opened.call_historic(heard.append, {"question": "?"})
    trainer.extend(implementing("poll_opened", lambda question: f"late {question}"), "late")
    assert heard == ["early ?", "late ?"]
    trainer.run()
    assert len(heard) == 2


def test_a_plugin_added_between_runs_comes_last():
    trainer = trainer_of(implementing("poll_vote", lambda: 1))
    trainer.run()
    trainer.extend(implementing("poll_vote", lambda: 2), "second")
    trainer.extend(Poll())
    assert trainer.hook.poll_vote(question="?") == [1, 2]


def test_keyword_only_arguments_and_defaults_are_passed():
    counter = implementing("poll_count", lambda *, step, base=0: base + step)
    hook = trainer_of(Poll(), counter).hook
    assert (hook.poll_count(base=5), hook.poll_count(base=5, step=2)) == ([6], [7])


def test_a_failure_in_a_plugins_own_hook_names_the_plugin():
    hook = trainer_of(Poll(), implementing("poll_vote", lambda: 1 / 0)).hook
    with pytest.raises(ZeroDivisionError) as caught:
        hook.poll_vote(question="?")
    assert "'p1'" in caught.value.__notes__[0] and "poll_vote" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (implementing("poll_vote", lambda qestion: None), "Did you mean 'question'"),
        (implementing("poll_vote", lambda: None, wrapper=True), "wrapper must yield"),
    ],
)
def test_a_wrong_implementation_is_a_config_error(wrong, message):
    with pytest.raises(ConfigError, match=message):
        trainer_of(wrong, Poll()).run()


def test_a_trainer_whose_hooks_have_been_called_can_be_pickled():
    trainer = trainer_of(Poll())
    trainer.run()
    assert pickle.loads(pickle.dumps(trainer)).hook.poll_vote(question="?") == []
