"""Own loops, LightningModules, sparse gradients, metrics and predictions, on two ranks.

One torchrun job does it all, as starting one is slow. This file is its script too.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import treadle
import treadle_torch
from treadle import SerialIterator, Trainer
from treadle._cli import main
from treadle_checkpoint import Checkpoint
from treadle_monitoring import Evaluator
from treadle_torch import StandardUpdater, TorchUpdater

pytestmark = [pytest.mark.xdist_group("hugging face"), pytest.mark.filterwarnings("ignore")]
X = torch.randn(13, 3, generator=torch.Generator().manual_seed(0))
Y = (X.sum(1) > 0).long()


def shared(*columns):
    """Steps of four examples on any number of ranks. The last leaves one rank with none."""
    return SerialIterator(columns, 4 // treadle_torch.join().size)


def own_loop():
    for budget in ("3 iterations", "2 epochs"):
        torch.manual_seed(0)
        model, total = nn.Linear(3, 2), torch.zeros(2, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.5, 0.9)
        updater = TorchUpdater({"net": model}, {"sgd": optimizer})
        trainer = Trainer(updater, shared(X, Y), budget, out="loop", plugins=[Checkpoint()])
        with trainer.steps() as steps:
            for x, y in steps:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.3)
                optimizer.step()
                total += model.weight.detach()
                if trainer.iteration == 6:
                    break
    return [*total.flatten().tolist(), trainer.iteration]


class Sparse(TorchUpdater):
    def update(self, batch):
        self.step("adam", self.modules()["net"](batch[0]).square().mean())


def sparse():
    found = []
    for standard in (False, True):
        torch.manual_seed(0)
        model = nn.Embedding(9, 1, sparse=True)
        optimizer = torch.optim.SparseAdam(list(model.parameters()), 0.1)
        updater = Sparse({"net": model}, {"adam": optimizer})
        if standard:
            updater = StandardUpdater(model, optimizer, lambda x, _: x.square().mean())
        Trainer(updater, shared(torch.arange(13) % 7, Y), "2 epochs", out="sparse").run()
        found += model.weight.flatten().tolist()
    return found


def lightning_module():
    from test_lightning import modules

    from treadle_torch.lightning import LightningUpdater

    torch.manual_seed(0)
    module = modules().Classifier()
    module.net[2].p = 0.0
    streams = {"validation": shared(X, Y)}
    trainer = Trainer(LightningUpdater(module), shared(X, Y), "2 epochs", eval_data=streams)
    trainer.out = "lightning"
    trainer.extend(Evaluator())
    trainer.run()
    scores = [x for key, x in sorted(trainer.log.last.items()) if key.startswith("validation")]
    return [*module.net[0].weight.flatten().tolist(), *scores]


def predictions():
    Path(name := f"train-{treadle_torch.join().rank}.toml").write_text(
        'seed = 1\n[experiment]\nfactory = "test_adopting_ranks:predicting"\n[plugins.checkpoint]\n'
        '[plugins.evaluate]\nstreams = ["test", "whole", "sampled"]\n'
        'metrics = { confusion = "test_predicting:confusion" }\n'
    )
    assert main(["run", name]) == 0
    found = []
    for stream in ("test", "whole", "sampled"):
        assert main(["predict", name, "--stream", stream, "--output", "out.npz"]) == 0
        if treadle_torch.join().rank == 0:
            with np.load("out.npz") as file:
                found += file["output"].flatten().tolist()
            (row,) = treadle.read_log("result")
            found += np.ravel(row[f"{stream}/confusion"]).tolist()
    return found


def predicting():
    from test_predicting import build

    trainer = build()
    trainer.updater.optimizer.param_groups[0]["lr"] = 0.0
    trainer.eval_data["whole"] = torch.utils.data.DataLoader(trainer.eval_data["whole"].dataset, 4)
    return trainer


JOBS = [own_loop, sparse, lightning_module, predictions]


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([*launch, __file__], capture_output=True, text=True, env=env, cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize("job", JOBS)
def test_two_ranks_give_what_one_process_does(job, on_two_ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert on_two_ranks[job.__name__] == pytest.approx(job(), rel=1e-4, abs=1e-5)


if __name__ == "__main__":
    found = {job.__name__: job() for job in JOBS}
    if treadle_torch.join().rank == 0:
        Path("found.json").write_text(json.dumps(found))
