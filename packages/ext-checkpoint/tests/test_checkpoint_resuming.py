import logging
import pickle
import shutil

import numpy as np
import pytest
from checkpoint_parts import (
    At,
    Crash,
    Descent,
    Holder,
    Record,
    Scores,
    contents,
    crash,
    files,
    make,
    name,
    outcome,
    path,
    run,
    stop,
)
from safetensors.numpy import load_file

import treadle
from treadle import ConfigError, FinishAfter, SerialIterator, Trainer, TreadleWarning, hookimpl
from treadle_checkpoint import Checkpoint

CONFIG = """
seed = 0
budget = "10 iterations"
[experiment]
factory = "checkpoint_parts:build"
batch_size = 4
loader = { workers = 2 }
[plugins.checkpoint]
trigger = "10 iterations"
keep = "all"
"""


@pytest.fixture
def configured(tmp_path):
    (tmp_path / "train.toml").write_text(CONFIG)

    def go(*changes, restart=False):
        trainer = treadle.load_config(tmp_path / "train.toml", changes)
        trainer.run(restart=restart)
        return trainer

    return go


@pytest.mark.parametrize("step", range(1, 19))
def test_a_run_stopped_after_any_step_ends_as_an_unbroken_one(tmp_path, step):
    reference = run(tmp_path / "reference", 18)
    first = run(tmp_path / "run", 18, Checkpoint(), At(step, stop))
    second = run(tmp_path / "run", 18, Checkpoint(), seed=9)
    assert first.updater.seen + second.updater.seen == reference.updater.seen
    assert outcome(second) == outcome(reference)
    assert second.elapsed >= first.elapsed > 0


@pytest.mark.parametrize(("saved", "more"), [(10, 10), (20, 0)])
def test_a_resume_takes_exactly_the_steps_that_are_left(tmp_path, saved, more):
    run(tmp_path, saved, Checkpoint(), examples=20)
    trainer = make(tmp_path, 1, Checkpoint(), examples=20)
    trainer.budget = "4 epochs"
    trainer.run()
    assert (len(trainer.updater.seen), trainer.iteration) == (more, 20)


def test_a_finished_job_leaves_its_files_as_they_are(tmp_path):
    run(tmp_path, 8, Checkpoint())
    before = contents(tmp_path)
    assert run(tmp_path, 8, Checkpoint()).updater.seen == []
    assert contents(tmp_path) == before


class Idle(treadle.Updater):
    def update(self, batch):
        pass

    def state_dict(self):
        return {}


class Counting:
    treadle_ignore = ("reads",)

    def __init__(self):
        self.reads = []

    def __len__(self):
        return 10_010

    def __getitem__(self, index):
        self.reads.append(index)
        return index


def test_no_used_example_is_read_again(tmp_path):
    first, second = Counting(), Counting()
    for dataset, steps in ((first, 10_000), (second, 10_010)):
        data = SerialIterator(dataset, 1, shuffle=True, collate=list)
        Trainer(Idle(), data, (steps, "iteration"), out=tmp_path, plugins=[Checkpoint()]).run()
    assert len(second.reads) == 10
    assert sorted(first.reads + second.reads) == list(range(10_010))


def test_data_that_can_only_be_replayed_says_so(tmp_path, caplog):
    for steps in (3, 5):
        Trainer(Idle(), range(9), (steps, "iteration"), out=tmp_path, plugins=[Checkpoint()]).run()
    assert "replaying 3 batches" in caplog.text


def test_patience_and_the_best_go_on_across_a_restart(tmp_path):
    def attempt(steps):
        early = FinishAfter({"min": "score", "patience": 3})
        scores = Scores([0.5, 0.3, 0.4, 0.4, 0.4, 0.1])
        return run(
            tmp_path, steps, scores, early, Checkpoint(), best=Checkpoint({"min": "score"}, 1)
        )

    attempt(4)
    assert attempt(6).iteration == 5
    assert attempt(6).updater.seen == []
    assert files(tmp_path) == [name(2, "best"), name(4), name(5)]


def test_an_edited_interval_applies(tmp_path, configured):
    configured()
    configured("budget=20 iterations", "plugins.checkpoint.trigger=5 iterations")
    assert files(tmp_path / "result") == [name(10), name(15), name(20)]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("experiment.batch_size=8", "experiment.batch_size was 4 and is now 8"),
        ("experiment.loader.workers=0", "experiment.loader.workers was 2 and is now 0"),
        ("experiment.examples=24", "experiment.examples was not set and is now 24"),
    ],
)
def test_a_changed_experiment_is_refused_with_both_values(tmp_path, configured, change, said):
    configured()
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match=f"{said}.*--restart.*allow_changes = "):
        configured(change)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("key", ["loader", "loader.workers", "experiment.loader.workers"])
def test_allow_changes_accepts_the_keys_it_names_and_no_others(configured, key):
    configured()
    changes = ["experiment.loader.workers=0", f'plugins.checkpoint.allow_changes=["{key}"]']
    assert configured(*changes, "budget=11 iterations").iteration == 11
    with pytest.raises(ConfigError, match="batch_size was 4"):
        configured(*changes, "experiment.batch_size=8")


def test_spelling_out_the_factorys_default_is_no_change(configured):
    configured()
    assert configured("experiment.examples=23", "budget=11 iterations").iteration == 11
    assert configured("budget=12 iterations").iteration == 12


def test_a_resume_is_announced_at_the_level_that_a_script_shows(configured, caplog):
    configured()
    configured("budget=11 iterations")
    assert [r.levelname for r in caplog.records if "resuming at" in r.message] == ["WARNING"]


def test_a_changed_seed_is_said_to_have_no_effect(configured):
    configured()
    with pytest.warns(TreadleWarning, match="the seed was 0 and is now 1"):
        assert configured("seed=1").updater.seen == []


def test_restart_moves_the_old_run_aside(tmp_path, configured):
    configured()
    before = contents(tmp_path / "result" / "checkpoints")
    assert len(configured("experiment.batch_size=8", restart=True).updater.seen) == 10
    assert contents(tmp_path / "result.1" / "checkpoints") == before


class Plain(treadle.Updater):
    def __init__(self, **weights):
        self.weights = weights

    def update(self, batch):
        pass

    def parameters(self):
        return self.weights

    def set_parameters(self, values):
        self.weights = dict(values)


@pytest.mark.parametrize(
    ("weights", "said"),
    [
        ({"w": np.zeros(4)}, r"w was float64 \(3,\), is float64 \(4,\)"),
        ({"w": np.zeros(3, "f4")}, r"w was float64 \(3,\), is float32 \(3,\)"),
        ({"w": np.zeros(3), "b": np.zeros(1)}, "b was absent"),
    ],
)
def test_a_changed_model_is_named_by_its_path(tmp_path, weights, said):
    Trainer(Plain(w=np.zeros(3)), [1], "1 epoch", out=tmp_path, plugins=[Checkpoint()]).run()
    with pytest.raises(ConfigError, match=f"{name(1)} does not fit.*{said}"):
        Trainer(Plain(**weights), [1], "2 epochs", out=tmp_path, plugins=[Checkpoint()]).run()


def test_plugins_may_be_added_dropped_and_renamed(tmp_path):
    run(tmp_path, 4, Checkpoint(), kept=Holder(1), dropped=Holder(2))
    trainer = run(tmp_path, 5, added=Holder(3), kept=Holder(), saver=Checkpoint(keep=1))
    assert [trainer.plugins[each].value for each in ("kept", "added")] == [1, 3]
    assert files(tmp_path) == [name(4), name(5, "saver")]


def damage(file, how):
    data = bytearray(file.read_bytes())
    if how == "one byte":
        data[-len(data) // 3] ^= 1
    file.write_bytes({"cut short": data[: len(data) // 2], "empty": b""}.get(how, data))


@pytest.mark.parametrize("how", ["cut short", "empty", "one byte"])
def test_a_damaged_checkpoint_is_passed_over_and_kept(tmp_path, how):
    run(tmp_path / "run", 12, Checkpoint())
    damage(path(tmp_path / "run", 12), how)
    with pytest.warns(TreadleWarning, match=f"{name(12)}.*skipping it"):
        trainer = run(tmp_path / "run", 14, Checkpoint())
    assert len(trainer.updater.seen) == 8
    assert outcome(trainer) == outcome(run(tmp_path / "reference", 14))
    assert f"{name(12)}.set-aside-1" in files(tmp_path / "run")


def test_a_damaged_later_file_does_not_push_out_a_good_one(tmp_path):
    run(tmp_path, 12, Checkpoint())
    damage(path(tmp_path, 12), "one byte")
    with pytest.warns(TreadleWarning):
        run(tmp_path, 8, Checkpoint(keep=1))
    assert files(tmp_path) == [name(8), f"{name(12)}.set-aside-1"]


def test_with_every_checkpoint_damaged_the_run_fails(tmp_path):
    run(tmp_path, 12, Checkpoint())
    damage(path(tmp_path, 6), "one byte")
    damage(path(tmp_path, 12), "cut short")
    before = contents(tmp_path)
    with pytest.warns(TreadleWarning), pytest.raises(ConfigError, match=r"is valid.*--restart"):
        run(tmp_path, 14, Checkpoint())
    assert contents(tmp_path) == before


def pair(best_first):
    both = [
        ("checkpoint", Checkpoint("2 iterations", 1)),
        ("best", Checkpoint({"min": "score"}, 1)),
    ]
    return {"scores": Scores([5, 4, 4, 1, 3, 3, 3, 0.5, 2]), **dict(both[:: 1 - 2 * best_first])}


@pytest.mark.parametrize("best_first", [False, True])
@pytest.mark.parametrize("lost", ["best", "checkpoint"])
@pytest.mark.filterwarnings("ignore:.*skipping it")
@pytest.mark.parametrize(
    "lose", [lambda file: file.unlink(), lambda file: damage(file, "one byte")]
)
def test_a_kill_between_two_saves_loses_neither(tmp_path, best_first, lost, lose):
    run(tmp_path, 4, **pair(best_first))
    lose(path(tmp_path, 4, lost))
    with pytest.raises(Crash):
        run(tmp_path, 7, At(5, crash), **pair(best_first))
    assert [each for each in files(tmp_path) if "aside" not in each] == [name(4, "best"), name(4)]
    path(tmp_path, 4, "best" if lost == "checkpoint" else "checkpoint").unlink()
    trainer = run(tmp_path, 7, **pair(not best_first))
    assert len(trainer.updater.seen) == 3
    assert outcome(trainer)[0] == outcome(run(tmp_path / "reference", 7))[0]
    assert path(tmp_path, 4, "best").exists()


def test_a_lone_best_instance_saves_the_end_without_losing_the_best(tmp_path):
    for steps, trained in ((4, 4), (4, 0), (5, 1)):
        trainer = run(
            tmp_path, steps, Scores([3, 1, 2, 2, 2]), best=Checkpoint({"min": "score"}, 1)
        )
        assert len(trainer.updater.seen) == trained
    assert files(tmp_path) == [name(2, "best"), name(5, "last-of-best")]


@pytest.mark.parametrize("source", ["", "checkpoints", f"checkpoints/{name(6)}"])
def test_resume_from_goes_on_from_another_run_and_leaves_it_alone(tmp_path, source):
    old, new = tmp_path / "old", tmp_path / "new"
    run(old, 9, Checkpoint())
    before = contents(old)
    run(new, 12, Checkpoint(resume_from=old / source), seed=5)
    assert contents(old) == before
    shutil.rmtree(old)
    trainer = run(new, 14, Checkpoint(resume_from=old / source))
    assert len(trainer.updater.seen) == 2
    assert outcome(trainer) == outcome(run(tmp_path / "reference", 14))


@pytest.mark.parametrize("source", [name(6), "checkpoint-00000006.model.safetensors", "."])
def test_init_from_takes_only_the_weights_and_only_once(tmp_path, source):
    old = run(tmp_path / "old", 6, Checkpoint(save_separately=["model"]), Holder("old"))
    before = contents(old.out)
    reference = make(tmp_path / "reference", 5, seed=3)
    reference.updater.load_state_dict({"model": old.updater.model})
    reference.run()
    for steps in (2, 5):
        saver = Checkpoint(init_from=old.out / "checkpoints" / source)
        trainer = run(tmp_path / "new", steps, saver, Holder("new"), seed=3)
    assert outcome(trainer) == outcome(reference)
    assert trainer.plugins["holder"].value == "new"
    assert contents(old.out) == before


@pytest.mark.parametrize("option", ["resume_from", "init_from"])
def test_a_source_that_is_no_checkpoint_is_refused(tmp_path, option):
    with pytest.raises(ConfigError, match=f"{option}: there is no file"):
        run(tmp_path / "new", 2, Checkpoint(**{option: tmp_path / "missing"}))
    assert not (tmp_path / "new").exists()
    with pytest.raises(ConfigError, match="there is no checkpoint in"):
        run(tmp_path / "new", 2, Checkpoint(**{option: tmp_path}))
    (tmp_path / "model.pt").write_bytes(pickle.dumps({"w": [1.0] * 9}))
    with pytest.raises(ConfigError, match=r"model.pt is .*not a checkpoint"):
        run(tmp_path / "new", 2, Checkpoint(**{option: tmp_path / "model.pt"}))


def test_frozen_weights_are_left_out_and_checked(tmp_path):
    reference = run(tmp_path / "reference", 9, Checkpoint())
    for steps in (4, 7, 9):
        trainer = run(tmp_path / "run", steps, Checkpoint(frozen=False))
    assert outcome(trainer) == outcome(reference)
    sizes = [path(each.out, 9).stat().st_size for each in (reference, trainer)]
    assert sizes[0] - sizes[1] > 0.95 * trainer.updater.model["table"].nbytes
    with pytest.raises(ConfigError, match=r"table was \w{12} and is now \w{12}"):
        run(tmp_path / "run", 10, Checkpoint(frozen=False), seed=1)


def test_a_frozen_weight_that_changes_after_all_is_stored(tmp_path):
    change = At(2, lambda trainer: trainer.updater.model["table"].fill(0.5))
    run(tmp_path, 3, Checkpoint(frozen=False), change)
    assert run(tmp_path, 4, Checkpoint(frozen=False)).updater.model["table"][7] == 0.5


def test_frozen_weights_that_came_from_init_from_are_found_there_again(tmp_path):
    base = run(tmp_path / "base", 1, Checkpoint(), seed=7)
    reference = run(tmp_path / "reference", 9, Checkpoint(init_from=base.out))
    for steps in (4, 9):
        trainer = run(tmp_path / "run", steps, Checkpoint(init_from=base.out, frozen=False))
    assert outcome(trainer) == outcome(reference)
    assert "state/updater/model/table" in load_file(path(reference.out, 9))
    assert "state/updater/model/table" not in load_file(path(trainer.out, 9))


def test_a_trainer_pickled_in_mid_run_sets_later_files_aside(tmp_path, caplog):
    trainer = run(tmp_path, 4, Checkpoint())
    pickled = pickle.dumps(trainer)
    trainer.budget = "12 iterations"
    trainer.run()
    expected = outcome(trainer)
    again = pickle.loads(pickled)
    again.budget = "5 iterations"
    with caplog.at_level(logging.INFO):
        again.run()
    assert f"moved {path(tmp_path, 12)}" in caplog.text
    resumed = run(tmp_path, 12, Checkpoint())
    assert (len(resumed.updater.seen), outcome(resumed)) == (7, expected)


def test_evaluate_load_reads_a_checkpoint_and_writes_nothing(tmp_path):
    trained = run(tmp_path, 9, Checkpoint())
    before = contents(tmp_path)
    for given, iteration in ((None, 9), (path(tmp_path, 6), 6)):
        trainer = make(tmp_path, 9, Checkpoint(), seed=4)
        loaded = trainer.plugins["checkpoint"].evaluate_load(trainer, given)
        assert (loaded, trainer.iteration) == (path(tmp_path, iteration), iteration)
        assert (outcome(trainer)[0] == outcome(trained)[0]) == (given is None)
    assert contents(tmp_path) == before


def test_a_state_made_in_before_training_may_follow_the_checkpoint_plugin(tmp_path):
    class Late(Holder):
        def __init__(self):
            pass

        @hookimpl
        def before_training(self):
            self.value = 1

    data = SerialIterator((np.arange(4.0),), 2)
    Trainer(
        Descent(), data, "1 epoch", out=tmp_path, plugins=[Checkpoint(), Late(), Record()]
    ).run()
    assert files(tmp_path) == [name(2)]


def test_a_copy_named_after_a_date_is_not_taken_for_the_newest(tmp_path):
    run(tmp_path, 12, Checkpoint("4 iterations"))
    shutil.copy(path(tmp_path, 4), path(tmp_path, 20240131, "backup"))
    before = files(tmp_path)
    assert run(tmp_path, 12, Checkpoint("4 iterations")).updater.seen == []
    assert files(tmp_path) == before


class Rated(Descent):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def hyperparameters(self):
        return {"lr": self.rate}

    def state_dict(self):
        return super().state_dict() | {"rate": self.rate}

    def load_state_dict(self, state):
        self.rate = state["rate"]


def test_an_allowed_change_that_the_saved_optimizer_undoes_has_a_warning(tmp_path, monkeypatch):
    def go(**experiment):
        plugins = [Checkpoint(allow_changes=list(experiment))]
        trainer = Trainer(Rated(experiment["rate"]), [(np.ones(2),)], "1 epoch", plugins=plugins)
        trainer.out, trainer.settings = tmp_path, {"experiment": experiment}
        trainer.run()

    go(rate=0.1, workers=2)
    go(rate=0.1, workers=4)
    with pytest.warns(TreadleWarning, match="rate was 0.1 and is now 0.5, but .* its saved value"):
        go(rate=0.5, workers=2)

    def refuse(self, name, value):
        raise ConfigError("its own scheduler drives the rate")

    monkeypatch.setattr(Rated, "set_hyperparameter", refuse)
    go(rate=0.5, workers=2)


def test_looking_for_an_undone_change_sets_nothing_after_the_load(tmp_path):
    class Grouped(Rated):
        def set_hyperparameter(self, name, value):
            self.rate, self.follower = value, value

        def load_state_dict(self, state):
            self.rate, self.follower = state["rate"], "as saved"

    def go(rate):
        plugins = [Checkpoint(allow_changes=["rate"])]
        trainer = Trainer(Grouped(rate), [(np.ones(2),)], "1 epoch", out=tmp_path, plugins=plugins)
        trainer.settings = {"experiment": {"rate": rate}}
        trainer.run()
        return trainer.updater

    go(0.1)
    with pytest.warns(TreadleWarning, match="its saved value"):
        assert go(0.5).follower == "as saved"


@pytest.mark.parametrize(
    ("option", "fix"), [("init_from", "in the factory"), ("resume_from", "with init_from")]
)
def test_a_restart_is_not_advised_where_it_would_meet_the_same_file(tmp_path, option, fix):
    def go(out, width, **options):
        plugins = [Checkpoint(**options)]
        Trainer(Plain(w=np.ones(width)), [0], "1 epoch", out=tmp_path / out, plugins=plugins).run()

    go("first", 2)
    with pytest.raises(ConfigError, match=fix) as error:
        go("second", 3, **{option: tmp_path / "first"})
    assert "--restart" not in str(error.value)


def test_a_file_of_another_format_is_not_called_damaged(tmp_path):
    (tmp_path / "weights.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    with pytest.raises(ConfigError, match="no other format is read: load it in the factory"):
        run(tmp_path / "run", 1, Checkpoint(init_from=tmp_path / "weights.h5"))


def test_an_npz_file_gives_weights_and_is_never_unpickled(tmp_path):
    def start(option="init_from"):
        plugins = [Checkpoint(**{option: file})]
        trainer = Trainer(Plain(w=np.ones(2)), [0], "1 epoch", out=tmp_path / "o", plugins=plugins)
        trainer.run(restart=True)
        return trainer.updater.parameters()["w"].tolist()

    np.savez(file := tmp_path / "weights.npz", w=[3.0, 4.0])
    assert start() == [3, 4]
    with pytest.raises(ConfigError, match="plain weights: init_from takes those"):
        start("resume_from")
    np.savez(file, w=np.array([3.0, None]))
    with pytest.raises(ConfigError, match="allow_pickle=False"):
        start()
    for content in (pickle.dumps({"w": [3.0, 4.0]}), file.read_bytes()[:-9]):
        file.write_bytes(content)
        with pytest.raises(ConfigError, match=r"as an \.npz file of arrays"):
            start()


def test_a_new_trigger_applies_as_one_given_at_first(tmp_path):
    saver = Checkpoint(keep=1)
    saver.trigger = {"min": "score"}
    run(tmp_path, 3, Scores([2, 1, 3]), saver)
    assert files(tmp_path) == [name(2), name(3, "last-of-checkpoint")]


@pytest.mark.parametrize("option", ["resume_from", "init_from"])
@pytest.mark.parametrize(
    ("source", "said"),
    [("", "moved aside"), (f"checkpoints/{name(3)}", "moved aside"), ("../typo", "no file")],
)
def test_a_restart_that_would_lose_its_source_moves_nothing(tmp_path, option, source, said):
    out = run(tmp_path / "result", 3, Checkpoint()).out
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match=said):
        make(out, 5, Checkpoint(**{option: out / source})).run(restart=True)
    assert contents(tmp_path) == before
