"""Runs on "machines", which are folders, that share a mirror on disk."""

import json

import treadle
from treadle import hookimpl
from treadle.testing import tiny_trainer
from treadle_checkpoint import Checkpoint
from treadle_mirror import Mirror


class Record:
    """Logs the weights, writes a file of its own, and attaches a file at every fourth step."""

    def __init__(self, tag):
        self.tag = tag

    @hookimpl
    def on_report(self, trainer):
        trainer.log.record({"w": trainer.updater.parameters()["main/weight"], "tag": self.tag})
        trainer.log.file("notes/tags.txt").write(self.tag)
        if trainer.iteration % 4 == 0:
            with treadle.files.staged(trainer.out / f"media/a b-{trainer.iteration}.txt") as file:
                file.write(self.tag.encode())


class At:
    def __init__(self, iteration, action):
        self.iteration, self.action = iteration, action

    @hookimpl
    def after_step(self, trainer):
        if trainer.iteration == self.iteration:
            self.action()


def make(out, steps, store, *plugins, tag="", keep=3, wait="5 minutes", **options):
    treadle.seed(0)
    saver = Checkpoint("2 iterations", keep, **options)
    mirror = [Mirror(store.as_uri(), wait=wait)] if store else []
    plugins = [Record(tag), saver, *mirror, *plugins]
    return tiny_trainer((steps, "iteration"), out=out, plugins=plugins)


def run(*args, restart=False, **kwargs):
    trainer = make(*args, **kwargs)
    trainer.run(restart=restart)
    return trainer


def outcome(trainer):
    rows = [{k: v for k, v in row.items() if k != "elapsed"} for row in trainer.log]
    return {k: v.tobytes() for k, v in trainer.updater.parameters().items()}, rows


def tags(trainer):
    found = "".join(row["tag"] for row in trainer.log)
    assert (trainer.out / "notes/tags.txt").read_text() == found
    return found


def path(folder, iteration, series="checkpoint"):
    return folder / f"checkpoints/{series}-{iteration:08d}.safetensors"


def iterations(folder, series="checkpoint"):
    found = folder.glob(f"checkpoints/{series}-????????.safetensors")
    return sorted(int(each.stem[-8:]) for each in found)


def contents(folder):
    """A run's files, without what only one of `out` and the mirror has."""
    files = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
    own = (".", "mirror/", "set-aside-")
    return {name: p.read_bytes() for name, p in files.items() if not name.startswith(own)}


def rewind(out, iteration):
    """What `treadle rewind` leaves, as far as the mirror reads it."""
    for later in iterations(out):
        if later > iteration:
            path(out, later).rename(f"{path(out, later)}.set-aside-1")
    with (out / "rewinds.jsonl").open("a") as file:
        print(json.dumps({"id": f"{file.tell():x}", "iteration": iteration}), file=file)
