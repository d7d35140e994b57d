"""An evaluation whose loader's real workers die of the stop signal."""

import json
import subprocess
import sys

SCRIPT = """
import json, os, signal, time, torch, treadle
from treadle_monitoring import Evaluator

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.02)
        return float(index)

class Signalled(treadle.Updater):
    def update(self, batch):
        pass

    def evaluate(self, batch):
        if self.trainer.stop_signal is None:
            os.killpg(0, signal.SIGTERM)  # a group of its own: this process and its workers
        treadle.report({"x": batch.mean()})

data = torch.utils.data.DataLoader(
    Slow(), num_workers=1, persistent_workers=True, multiprocessing_context="fork"
)
trainer = treadle.Trainer(Signalled(), [0], "9 epochs", eval_data={"v": data})
trainer.extend(Evaluator())
trainer.run()
print(json.dumps([trainer.iteration, trainer.stop_reason, trainer.log.last]))
"""


def test_the_iteration_is_completed_with_new_workers(tmp_path):
    command = [sys.executable, "-c", SCRIPT]
    printed = subprocess.check_output(command, cwd=tmp_path, start_new_session=True, timeout=120)
    assert json.loads(printed) == [1, "SIGTERM", {"v/main/x": 5.5}]
