import dataclasses
import warnings
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest

import treadle
from treadle import arrays
from treadle._data.trail import checksum

z = np.zeros


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    y: object
    origin: str = dataclasses.field(init=False, default="lab")

    def __post_init__(self):
        assert not self.x.any(), "a copy must not be built anew"


class Plain:
    def __init__(self, x, y):
        self.x, self.y, self.itself, self.tool = x, y, self, print


class Dotted(dict):
    __getattr__ = dict.__getitem__


class Mirror(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Sized:
    def __init__(self, tokens, size):
        self.tokens, self.size = tokens, size

    def __len__(self):
        return self.size


CONTAINERS = [
    *(Frozen, Plain, SimpleNamespace, namedtuple("Pair", "x y"), dict, OrderedDict, UserDict),
    *(Dotted, Mirror, lambda **items: defaultdict(list, items), lambda **i: MappingProxyType(i)),
]


@pytest.mark.parametrize("make", CONTAINERS)
def test_any_container_is_searched_counted_and_rebuilt(make):
    batch = make(x=z((5, 3)), y=z(5))
    assert [name for name, _ in arrays.fields(batch)] == ["x", "y"]
    assert arrays.length(batch) == arrays.length((batch, z(5))) == 5
    assert arrays.map_fields(lambda x: x, batch) is batch
    ones = arrays.map_fields(lambda x: x + 1, batch)
    assert type(ones) is type(batch)
    assert [x.sum() for _, x in arrays.fields((batch, ones))] == [0, 0, 15, 5]
    sums = [checksum(each, most=99) for each in (batch, make(x=z((5, 3)), y=z(5)), ones)]
    assert sums[0] == sums[1] != sums[2]


def test_a_rebuilt_container_keeps_what_else_it_holds():
    extra = Dotted(x=z(2))
    extra.mask = z(2)
    given = [Frozen(z(2), 0), defaultdict(list, x=z(2)), Mirror(x=z(2)), extra, deque([z(2)])]
    frozen, default, mirror, extra, queue = arrays.map_fields(lambda x: x + 1, given)
    assert (frozen.origin, default["other"], mirror.x is mirror["x"]) == ("lab", [], True)
    assert extra.mask.all() and queue.pop().all()


def test_a_checksum_of_the_first_release_still_matches():
    batch = (Frozen(z(2), 1), np.arange(2))
    assert checksum(batch) == checksum(np.arange(2)) != checksum(np.arange(3))


def images(n):
    return [z((3, 4 + i, 4)) for i in range(n)]


def boxes(n):
    return [{"boxes": z((3, 4)), "labels": z(3, int)} for _ in range(n)]


STOCK = {
    "tuple": lambda n: (z((n, 4)), z(n)),
    "list": lambda n: [z((n, 3, 2, 2)), z((n, 3, 4, 4))],
    "nested": lambda n: [[z((n, 2)), z((n, 3))], [z(n), z(n)]],
    "columns": lambda n: {"ids": [z(n)] * 4, "label": z(n)},
    "padded": lambda n: {"input_ids": z((n, 9 - n)), "pixel_values": z((7 * n, 2))},
    "shared mask": lambda n: (z((n, 5)), z((1, 5, 5)), 0.5),
    "strings": lambda n: ["a"] * n,
    "pairs of strings": lambda n: [("a",) * n, ("b",) * n],
    "strings and labels": lambda n: (["a"] * n, [1] * n),
    "detection": lambda n: (images(n), boxes(n)),
    "zipped detection": lambda n: (tuple(images(n)), tuple(boxes(n))),
    "images": lambda n: {"images": images(n)},
    "ragged": lambda n: ([z(7 + i) for i in range(n)], [z(7 + i, int) for i in range(n)]),
    "ragged and labels": lambda n: ([z(7)] * n, z(n)),
    "examples": lambda n: [{"image": z((3, 4, 4)), "height": 4}] * n,
    "uncollated": lambda n: [(z(6), 1)] * n,
    "objects": lambda n: [Plain(z(6), z(6))] * n,
    "graphs": lambda n: SimpleNamespace(x=z((5 * n, 2)), edges=z((2, 9)), num_graphs=n),
    "graphs and labels": lambda n: (SimpleNamespace(x=z((9, 2)), batch_size=n), z(n)),
    "length": lambda n: Sized(z(11), n),
}


@pytest.mark.parametrize("name", STOCK)
def test_examples_are_counted(name):
    assert [arrays.length(STOCK[name](n)) for n in range(1, 7)] == [1, 2, 3, 4, 5, 6]


def test_a_list_of_arrays_of_several_lengths_holds_examples():
    assert arrays.length([z(7), z(5), z(7)]) == 3


class Loader(list):
    batch_size = 4


class Reporter(treadle.Updater):
    def update(self, batch):
        for _ in self.micro_batches(batch):
            pass

    def evaluate(self, batch):
        treadle.report({"loss": 1.0})


def said(data, use, tmp_path, **options):
    updater = Reporter()
    vars(updater).update(options, batches_per_step=2 if use == "accumulate" else 1)
    trainer = treadle.Trainer(updater, data, "2 epochs", eval_data={"v": data}, out=tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.run()
        for batch in data * 2 if use == "evaluate" else ():
            trainer.observe(batch, "v")
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("use", ["accumulate", "evaluate"])
def test_stock_batches_trigger_no_warning(use, tmp_path):
    for name, make in STOCK.items():
        for kind in (list, Loader):
            for tail in (1, 2, 3):
                assert said(kind(map(make, (4, 4, tail))), use, tmp_path) == [], (name, tail)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ([(z((7, n)), z(n)) for n in (4, 2)], "fields have the lengths 7 and 2"),
        (Loader((z((7, n)), z((7, n))) for n in (4, 2)), "second axis"),
        ([{"x": z((9 * n, 2)), "y": z(n)} for n in (4, 2)], "lengths 18 and 2"),
        ([{"images": [z((3, 4, 4))] * n} for n in (4, 2)], "may be 3 or 2"),
        (Loader([object(), object()]), "no array"),
    ],
)
def test_a_guess_is_named_once_where_it_weighs_a_mean(data, words, tmp_path):
    for use in ("accumulate", "evaluate"):
        [message] = said(data, use, tmp_path)
        assert words in message and "weight=" in message
    assert said(data, "accumulate", tmp_path, _weight=len) == []
    assert said(data, "plain steps", tmp_path) == []


def test_a_guess_is_harmless_among_equal_batches(tmp_path):
    assert said([(z((7, 4)), z(4))] * 3, "evaluate", tmp_path) == []
