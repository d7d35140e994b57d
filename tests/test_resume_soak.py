import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

LONG = int(os.environ.get("TREADLE_SOAK_KILLS", 100))


@pytest.mark.parametrize(
    "engine", ["numpy", "torch", "jax", pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("kills", [5, pytest.param(LONG, marks=pytest.mark.long)])
def test_killed_runs_end_with_the_references_weights_and_log(tmp_path, engine, kills):
    script, seed = (
        Path(__file__).with_name("resume_soak.py"),
        os.environ.get("TREADLE_SOAK_SEED", "0"),
    )
    command = [sys.executable, script, engine, str(kills), tmp_path, seed]
    counts = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    print(engine, counts)
    assert counts["kills"] >= kills
    assert counts["mid_save"] >= kills // 20
