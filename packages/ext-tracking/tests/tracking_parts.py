"""A run that can be stopped and resumed with nothing but the core, and a reader of W&B's files."""

import copy
import json
import struct

import treadle

#: Nothing may leave the machine.
QUIET = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
    "WANDB_API_KEY": "0" * 40,
}


class Counter(treadle.Updater):
    """Logs `values(iteration)` at each step."""

    def __init__(self, values):
        self.values = values

    def update(self, batch):
        self.trainer.log.record(self.values(self.trainer.iteration + 1))

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Saver:
    """Keeps the state after every iteration, and starts from one."""

    def __init__(self, state):
        self.state, self.states = state, {}

    @treadle.hookimpl
    def restore(self, trainer):
        if self.state:
            trainer.load_state_dict(copy.deepcopy(self.state))

    @treadle.hookimpl
    def after_iteration(self, trainer):
        self.states[trainer.iteration] = copy.deepcopy(trainer.state_dict())


def train(out, steps, *plugins, state=None, values=lambda n: {"loss": 1 / n}, settings=None):
    """Returns the state after each iteration."""
    saver = Saver(state)
    budget = f"{steps} iterations"
    trainer = treadle.Trainer(Counter(values), range(9), budget, out=out, plugins=[saver, *plugins])
    trainer.settings = settings or {}
    trainer.run()
    return saver.states


def wandb_records(folder):
    """Those of an offline run. Its file is in LevelDB's log format, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("*.wandb")
    content, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        length, kind = struct.unpack_from("<HB", content, at + 4)
        record, at = record + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(record)
            record = b""
        at += left if (left := -at % 32768) < 7 else 0


def wandb_history(folder):
    return [
        {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}
        for record in wandb_records(folder)
        if (items := record.history.item)
    ]
