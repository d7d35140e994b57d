import numpy as np
import pytest
from monitoring_parts import Line, Saver, fit, points, run, together

import treadle
from treadle import ConfigError
from treadle_monitoring import NanGuard, NotFiniteError


def spoilt(*examples, field="x"):
    data = points()
    data[field][list(examples)] = np.nan
    return data


def test_it_names_the_step_key_and_field_and_keeps_the_batch(tmp_path):
    saver, data = Saver(), spoilt(25, field="y") | {"file": np.arange(40)}
    trainer = fit(tmp_path, saver, NanGuard(), data=data)
    with pytest.raises(NotFiniteError) as caught:
        trainer.run()
    for part in ("iteration 7", "main/loss is nan", "field 'y'", "main/w, main/b", "batch-7.npz"):
        assert part in str(caught.value)
    assert "holds 1 non-finite value (in row 1)" in str(caught.value)
    assert "field 'x'" not in str(caught.value)
    assert max(saver.states) == 6
    assert np.array_equal(trainer.updater.w, saver.states[6]["updater"]["model"]["w"])
    with np.load(tmp_path / "nan-guard" / "batch-7.npz") as batch:
        assert batch["file"].tolist() == [24, 25, 26, 27]
        assert np.array_equal(batch["y"], data["y"][24:28], equal_nan=True)


@pytest.mark.parametrize(
    ("evaluation", "said"),
    [("same", "is 'ratio' in main"), ("finite", "are finite.\nThe"), ("fails", "are finite.\nThe")],
)
def test_it_names_the_first_inner_value_if_the_batch_shows_it_again(tmp_path, evaluation, said):
    class Dividing(Line):
        def loss(self, batch):
            treadle.tag(batch["x"], "sound")
            return super().loss(batch | {"x": treadle.tag(batch["x"] * np.nan, "ratio")})

        def evaluate(self, batch):
            if evaluation == "fails":
                raise MemoryError
            (self if evaluation == "same" else Line()).loss(batch)

    with pytest.raises(NotFiniteError, match=said):
        fit(tmp_path, NanGuard(), updater=Dividing()).run()


def test_a_gradient_alone_is_enough(tmp_path):
    class Spoiling:
        @treadle.hookimpl
        def transform_gradients(self, trainer):
            trainer.updater.gradients()["main/b"][0] = np.inf

    with pytest.raises(NotFiniteError, match=r"not finite for main/b\.\n.*are finite"):
        fit(tmp_path, NanGuard(), Spoiling()).run()


def test_a_loss_alone_is_enough_and_the_weights_are_spared(tmp_path):
    class Penalised(Line):
        def loss(self, batch):
            treadle.report({"penalty_loss": np.inf, "accuracy": np.nan})
            return super().loss(batch)

    trainer = fit(tmp_path, NanGuard(), updater=Penalised())
    with pytest.raises(NotFiniteError, match=r"1: main/penalty_loss is inf\."):
        trainer.run()
    assert np.array_equal(trainer.updater.w, Line().w)


def test_parameters_that_were_bad_already_are_named(tmp_path):
    updater = Line()
    updater.b[0] = np.nan
    with pytest.raises(NotFiniteError, match=r"parameters are not finite in main/b\."):
        fit(tmp_path, NanGuard(), updater=updater).run()


@pytest.mark.parametrize("skip", [False, True])
def test_a_loss_reported_after_the_update_never_reaches_a_checkpoint(tmp_path, skip):
    class Late(Line):
        def update(self, batch):
            super().update(batch)
            treadle.report({"late_loss": np.nan})

    saver = Saver()
    with pytest.raises(NotFiniteError, match="iteration 1: main/late_loss"):
        fit(tmp_path, saver, NanGuard(skip=skip), updater=Late()).run()
    assert not saver.states


def test_skipping_equals_a_run_without_those_batches_buffers_included(tmp_path, caplog):
    trainer = fit(tmp_path, NanGuard(skip=True, keep=2), data=spoilt(0, 13), budget="2 epochs")
    counts = {row["iteration"]: row["nan-guard/skipped"] for row in run(trainer)}
    assert counts == {1: 1, 4: 2, 11: 3, 14: 4}
    kept = {name: np.delete(x, [0, 1, 2, 3, 12, 13, 14, 15], 0) for name, x in points().items()}
    clean = fit(tmp_path / "clean", data=kept)
    clean.run()
    np.testing.assert_equal(trainer.updater.state_dict(), clean.updater.state_dict())
    assert sorted(p.name for p in (tmp_path / "nan-guard").iterdir()) == [
        "batch-1.npz",
        "batch-4.npz",
    ]
    assert caplog.text.count("skipping iteration") == 2


@pytest.mark.parametrize(("keep", "count"), [(0, 0), ("all", 4)])
def test_it_keeps_no_batch_or_all(tmp_path, keep, count):
    fit(tmp_path, NanGuard(skip=True, keep=keep), data=spoilt(0, 13), budget="2 epochs").run()
    assert len(list(tmp_path.glob("nan-guard/*.npz"))) == count


def test_too_many_skips_in_a_row_stop_the_run_also_across_a_resume(tmp_path):
    saver = Saver()
    for plugin in (lambda: saver, lambda: Saver(saver.states[3])):
        trainer = fit(
            tmp_path, NanGuard(skip=True, max_skips=3), plugin(), data=spoilt(4, 8, 12, 16)
        )
        with pytest.raises(NotFiniteError, match=r"(?s)iteration 5.*max_skips"):
            trainer.run()


def test_a_misspelt_key_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match="Did you mean 'main/loss'"):
        fit(tmp_path, NanGuard("main/los")).run()


def test_a_fault_on_one_rank_stops_all_and_names_it(tmp_path):
    _, errors = together(2, lambda rank: fit(tmp_path, NanGuard(), data=spoilt(9)))
    for error in errors:
        assert isinstance(error, NotFiniteError)
        assert "iteration 2" in str(error)
        assert (
            "field 'x' of the batch holds 2 non-finite values (the first in row 0) on rank 1"
            in str(error)
        )
    assert (tmp_path / "nan-guard" / "batch-2-rank-1.npz").exists()


def test_a_buffer_that_is_infinite_by_design_does_not_stop_a_skip(tmp_path):
    class Masked(Line):
        def state_dict(self):
            return {"model": super().state_dict()["model"] | {"mask": np.array([0, -np.inf])}}

    trainer = fit(tmp_path, NanGuard(skip=True), updater=Masked(), data=spoilt(0))
    assert run(trainer)[-1]["nan-guard/skipped"] == 2


@pytest.mark.parametrize("example", [12, 20])
def test_a_buffer_that_is_made_at_a_later_step_is_guarded_too(tmp_path, example):
    class Growing(Line):
        def update(self, batch):
            if self.trainer.iteration >= 3:
                self.late = getattr(self, "late", 0) + batch["x"].mean(0)
            super().update(batch)

        def state_dict(self):
            late = {"late": self.late} if hasattr(self, "late") else {}
            return {"model": super().state_dict()["model"] | late}

    trainer = fit(tmp_path, NanGuard(skip=True), updater=Growing(), data=spoilt(example))
    if example == 12:
        with pytest.raises(NotFiniteError, match="iteration 4 cannot be skipped: late"):
            trainer.run()
    else:
        trainer.run()
        assert np.isfinite(trainer.updater.late).all()
