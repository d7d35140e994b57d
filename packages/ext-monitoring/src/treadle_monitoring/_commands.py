"""`treadle evaluate` and `treadle report`."""

import argparse
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import treadle
from treadle import ConfigError, arrays, printable
from treadle_monitoring._evaluator import Evaluator, check_stream, score_all
from treadle_monitoring._keys import Keys, check_globs
from treadle_monitoring._report import page
from treadle_monitoring._runs import read_runs, summary
from treadle_monitoring._text import say, short

_logger = logging.getLogger("treadle")


def evaluate(argv: Sequence[str]) -> None:
    """Score a saved run on its evaluation data."""
    parser = argparse.ArgumentParser(prog="treadle evaluate", description=evaluate.__doc__)
    add_run_arguments(parser)
    parser.add_argument(
        "--stream",
        action="append",
        metavar="NAME",
        help="score only this entry of eval_data (repeatable; default: all)",
    )
    parser.add_argument("--json", action="store_true", help="print the scores as one JSON object")
    args = parser.parse_args(argv)

    trainer = treadle.load_config(args.config, args.set, out=args.out)
    evaluators = [plugin for plugin in trainer.plugins.values() if isinstance(plugin, Evaluator)]
    evaluators = evaluators or [trainer.extend(Evaluator(streams=args.stream), "treadle evaluate")]
    streams = args.stream or list(trainer.eval_data)
    with trainer.prepared():
        for stream in streams:
            check_stream(trainer, stream)
        loaded = load_run(trainer, args)
        scores = {k: _plain(v) for k, v in score_all(trainer, evaluators, streams).items()}
    if trainer.world.rank:
        return
    _logger.info("scores of %s", loaded)
    if args.json:
        # As in the log, NaN and the infinities are strings.
        say(json.dumps(json.loads(json.dumps(scores), parse_constant=str)))
    else:
        width = max((len(printable(key)) for key in scores), default=0)
        say(*(f"{printable(key):{width}}  {short(value, 6)}" for key, value in scores.items()))


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="the run's TOML config")
    parser.add_argument(
        "--from",
        dest="path",
        type=Path,
        metavar="FILE",
        help="the weights to load: a checkpoint, a run's folder, a .safetensors or .npz file, "
        "or the name of a checkpoint plugin, such as best (default: the newest checkpoint)",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="a.b=VALUE",
        help="override one key of the config (repeatable)",
    )
    parser.add_argument("--out", metavar="DIR", help="the run's folder (default: the config's out)")


def load_run(trainer: treadle.Trainer, args: argparse.Namespace) -> Path:
    """In `prepared()`: load what the arguments name, and return its file."""
    if not trainer.hook.evaluate_load:
        raise ConfigError(
            f"{args.config}: no plugin can load a saved run: add [plugins.checkpoint], "
            "from treadle-checkpoint"
        )
    if args.path is None and not trainer.out.is_dir():
        raise ConfigError(f"there is no run in {trainer.out}: train first, or use --from")
    loaded = trainer.hook.evaluate_load(trainer=trainer, path=args.path)
    if loaded is None:
        raise ConfigError(f"there is no checkpoint in {trainer.out}: train first, or use --from")
    return Path(loaded)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return arrays.to_host(value).tolist() if arrays.is_array(value) else value


def report(argv: Sequence[str]) -> None:
    """Write an HTML report of one run, or compare several."""
    parser = argparse.ArgumentParser(prog="treadle report", description=report.__doc__)
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="OUT",
        help="a run's folder, a log file, or a folder that contains runs",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="the .html file to write (default: report.html in OUT, or in the current folder "
        "if there are several OUTs)",
    )
    parser.add_argument(
        "--keys",
        action="append",
        metavar="GLOB",
        help="show only the log keys that match (repeatable)",
    )
    args = parser.parse_args(argv)
    if args.output and args.output.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--output must be an .html file, not {args.output}")
    keys = Keys(args.keys)
    try:
        runs = read_runs(args.runs, keys)
        check_globs(keys.wanted, {key for run in runs for key in run.last}, sure=True)
        home = runs[0].folder if len(runs) == 1 else Path()
        home = args.runs[0] if len(args.runs) == 1 and args.runs[0].is_dir() else home
        path = args.output or home / "report.html"
        text = page(runs, keys)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    except OSError as error:
        raise ConfigError(f"cannot use {error.filename}: {error.strerror}") from None
    say(*summary(runs, keys), "", printable(path))
