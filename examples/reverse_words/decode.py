"""Reverse the words of typed lines with a trained model, or score it on held-out lines."""

import argparse
import sys
from pathlib import Path

import lines
from reverse_words import Reverser, text
from safetensors import SafetensorError
from safetensors.numpy import load_file

from treadle import ConfigError, TreadleError, printable


def load(path: Path) -> Reverser:
    """From a file of weights, or the newest in a run's folder."""
    files = [path] if path.is_file() else sorted(path.glob("checkpoints/*.model.safetensors"))
    if not files:
        raise ConfigError(f"there are no weights in {path}: train first, or give --weights")
    try:
        weights = load_file(files[-1])
        model = Reverser(weights["generator/first_state"].shape[1])
    except (SafetensorError, KeyError):
        raise ConfigError(f"{files[-1]} is not this model's .model.safetensors file") from None
    model.load_state_dict(weights)
    return model


def answer(model: Reverser, typed: str, beam: int) -> None:
    cleaned = lines.clean(typed)
    if unknown := "".join(sorted(set(cleaned).difference(lines.ALPHABET))):
        print(f"The model knows only ASCII, and not: {printable(unknown)}")
        return
    for line in lines.wrap(cleaned):
        best = model.decode(line, beam)[0]
        verdict = "right" if text(best) == lines.reverse_words(line) else "wrong"
        print(f"{text(best):{lines.WIDTH}}  {verdict}, cost {best.cost:.3f}", flush=True)


def score(model: Reverser, data: Path, beam: int) -> None:
    unseen = lines.read(data)[1]
    right = sum(text(model.decode(line, beam)[0]) == lines.reverse_words(line) for line in unseen)
    print(f"{right} of {len(unseen)} held-out lines exactly right: {right / len(unseen):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--weights",
        type=Path,
        default=Path(__file__).parent / "result",
        help="a run's folder, or a .model.safetensors file",
    )
    parser.add_argument("--beam", type=int, default=5, help="the beam's width")
    parser.add_argument("--score", type=Path, metavar="DATA", help="the text that it trained on")
    args = parser.parse_args()
    try:
        model = load(args.weights)
        if args.score:
            score(model, args.score, args.beam)
            return
        if sys.stdin.isatty():
            print("Type some English. Ctrl-D ends.")
        for typed in sys.stdin:
            answer(model, typed.removeprefix("\ufeff"), args.beam)
    except TreadleError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
