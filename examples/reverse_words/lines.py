"""Short lines of English, as symbols and in batches."""

import random
import re
import textwrap
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from treadle import ConfigError
from treadle_seq2seq import pad

WIDTH, HELD_OUT = 30, 1000
ALPHABET = "\n" + "".join(c for c in map(chr, range(32, 127)) if not c.isupper())
END = 0  # the newline

_PLAIN = str.maketrans("‘’“”–—", "''\"\"--")
_TREE = re.compile(r"\(\d .*\)")
_BRACKETS = {"-LRB-": "(", "-RRB-": ")"}
_SPLIT = re.compile(r" (?=[,.!?;:)']|n't)|(?<=[(`]) ")  # spaces that a treebank adds


def clean(text: str) -> str:
    """In lower case, with plain punctuation, no accents and single spaces."""
    text = unicodedata.normalize("NFKD", text.translate(_PLAIN)).lower()
    return " ".join("".join(c for c in text if not unicodedata.combining(c)).split())


def reverse_words(line: str) -> str:
    return " ".join(word[::-1] for word in line.split(" "))


def encode(line: str) -> list[int]:
    return [*map(ALPHABET.index, line), END]


def wrap(text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, break_on_hyphens=False)


def sentences(data: Path) -> Iterator[str]:
    """Each line of the text; of a treebank's line, the words without the tree."""
    files = sorted(data.glob("*.txt")) if data.is_dir() else [data] if data.is_file() else []
    if not files:
        raise ConfigError(
            f"{data} is not a text file or a folder of .txt files. Give some English text, as in "
            "--set experiment.data=PATH; train.toml says where to get it."
        )
    for file in files:
        try:
            text = file.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ConfigError(f"{file} must be UTF-8 text: {error}") from None
        for line in text.splitlines():
            if _TREE.fullmatch(line.strip()):
                line = " ".join(_BRACKETS.get(w, w) for w in re.findall(r" ([^()]+)\)", line))
                line = _SPLIT.sub("", line)
            yield clean(line)


def read(data: Path) -> tuple[list[str], list[str]]:
    """Lines to train on, and up to `HELD_OUT` lines that occur nowhere in the training text.

    One sentence in twenty is kept aside, and wrapped. The others give a line from each word on.
    """
    train, aside = [], []
    for sentence in dict.fromkeys(sentences(data)):
        (train if zlib.crc32(sentence.encode()) % 20 else aside).append(sentence)
    known, text = set(ALPHABET).issuperset, "\n".join(train)
    start = re.compile(rf"(?<!\S)(?=(\S.{{0,{WIDTH - 1}}})(?!\S))")
    lines = list(dict.fromkeys(filter(known, (line.rstrip() for line in start.findall(text)))))
    candidates = sorted({line for sentence in aside for line in wrap(sentence) if known(line)})
    random.Random(0).shuffle(candidates)
    unseen = list(islice((line for line in candidates if line not in text), HELD_OUT))
    if not lines or not unseen:
        raise ConfigError(f"{data} has too little English text: it needs a few hundred lines")
    return lines, unseen


def grouped(lines: Sequence[str], size: int) -> list[list[str]]:
    """Batches of lines of nearly one length, so that little time goes on padding."""
    ordered = sorted(random.Random(0).sample(lines, len(lines)), key=len)
    return [ordered[i : i + size] for i in range(0, len(ordered), size)]


def collate(groups: list[list[str]]) -> tuple[Any, Any, Any]:
    """The lines, their reversals, and the mask of both."""
    lines = [line for group in groups for line in group]
    sources, mask = pad(map(encode, lines))
    return sources, pad(encode(reverse_words(line)) for line in lines)[0], mask
