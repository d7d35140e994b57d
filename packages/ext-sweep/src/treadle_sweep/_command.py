"""`treadle sweep`."""

import argparse
import logging
import signal
from collections.abc import Sequence
from pathlib import Path

from treadle import TreadleError, files, printable
from treadle_sweep import _plan
from treadle_sweep._display import summary
from treadle_sweep._launchers import Local, Slurm
from treadle_sweep._record import Record
from treadle_sweep._sweep import Sweep


def sweep(argv: Sequence[str]) -> int:
    """Train a config with many settings and seeds, and rank the results.

    If the sweep is interrupted, run the same command again to resume it.
    """
    parser = argparse.ArgumentParser(prog="treadle sweep", description=sweep.__doc__)
    parser.add_argument("file", type=Path, metavar="FILE", help="the sweep's TOML file")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the sweep's folder (default: the file's out)"
    )
    parser.add_argument(
        "--allow-changes",
        action="store_true",
        help="resume even though the config has changed; finished runs are not trained again",
    )
    args = parser.parse_args(argv)
    plan = _plan.load(args.file, args.out)
    launcher = Local(plan) if plan.slurm is None else Slurm(plan)
    with files.locked(plan.out):
        earlier = signal.signal(signal.SIGTERM, _terminate)
        try:
            trials = Sweep(plan, Record(plan, args.allow_changes), launcher).run()
        except KeyboardInterrupt as stop:
            logging.getLogger("treadle").warning("stopping. Run the same command again to resume.")
            return 128 + (signal.SIGTERM if stop.args else signal.SIGINT)
        except OSError as error:
            raise TreadleError(f"the sweep cannot continue: {error}") from None
        finally:
            signal.signal(signal.SIGTERM, earlier)
            launcher.stop()
    print("\n".join(map(printable, summary(plan, trials))))
    return int(any(trial.errors for trial in trials) or not any(trial.ranked for trial in trials))


def _terminate(number: int, frame: object) -> None:
    raise KeyboardInterrupt(number)
