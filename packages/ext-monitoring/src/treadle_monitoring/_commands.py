"""`treadle evaluate` and `treadle report`."""

import argparse
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import treadle
from treadle import ConfigError, arrays, printable
from treadle_monitoring._evaluator import Evaluator, streams_of
from treadle_monitoring._keys import Keys, check_globs
from treadle_monitoring._report import page
from treadle_monitoring._runs import read_runs, summary
from treadle_monitoring._text import say, short

_logger = logging.getLogger("treadle")


def evaluate(argv: Sequence[str]) -> None:
    """Score a saved run on all of its eval_data, without training or writing anything."""
    parser = argparse.ArgumentParser(prog="treadle evaluate", description=evaluate.__doc__)
    parser.add_argument("config", metavar="CONFIG", help="a TOML file")
    parser.add_argument(
        "--from",
        dest="path",
        type=Path,
        metavar="FILE",
        help="a checkpoint, plain weights, or a checkpoint plugin's name for its newest",
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="a.b=VALUE", help="change one key"
    )
    parser.add_argument("--out", metavar="DIR", help="the run's folder, in place of the file's")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)

    trainer = treadle.load_config(args.config, args.set, out=args.out)
    evaluators = [plugin for plugin in trainer.plugins.values() if isinstance(plugin, Evaluator)]
    covered = {stream for evaluator in evaluators for stream in streams_of(evaluator, trainer)}
    rest = [stream for stream in trainer.eval_data if stream not in covered]
    if rest or not evaluators:
        evaluators.append(trainer.extend(Evaluator(streams=rest), "treadle evaluate"))
    with trainer.prepared():
        if not trainer.hook.evaluate_load:
            raise ConfigError(
                f"{args.config}: no plugin can load a saved run: add [plugins.checkpoint], "
                "from treadle-checkpoint"
            )
        if args.path is None and not trainer.out.is_dir():
            raise ConfigError(f"there is no run in {trainer.out}: train first, or use --from")
        loaded = trainer.hook.evaluate_load(trainer=trainer, path=args.path)
        if loaded is None:
            raise ConfigError(
                f"there is no checkpoint in {trainer.out}: train first, or use --from"
            )
        scores = {k: _plain(v) for each in evaluators for k, v in each.evaluate(trainer).items()}
    if trainer.world.rank:
        return
    _logger.info("scores of %s", loaded)
    if args.json:
        # As in the log, NaN and the infinities are strings.
        say(json.dumps(json.loads(json.dumps(scores), parse_constant=str)))
    else:
        width = max((len(printable(key)) for key in scores), default=0)
        say(*(f"{printable(key):{width}}  {short(value, 6)}" for key, value in scores.items()))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return arrays.to_host(value).tolist() if arrays.is_array(value) else value


def report(argv: Sequence[str]) -> None:
    """Write one self-contained HTML page about one run, or several overlaid."""
    parser = argparse.ArgumentParser(prog="treadle report", description=report.__doc__)
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="OUT",
        help="a run's folder or log, or a folder of runs",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="by default report.html: in OUT or, given several, in the working folder",
    )
    parser.add_argument("--keys", action="append", metavar="GLOB", help="only these keys")
    args = parser.parse_args(argv)
    if args.output and args.output.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--output names an .html file, not {args.output}")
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
