"""How many examples a batch holds."""

from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

from treadle._engine.nests import ATOMS, SEQUENCES, contents, is_array, is_flat, is_object

_OWN = ("num_graphs", "batch_size")


class Count(NamedTuple):
    """The ways to read a batch, or one of its fields."""

    readings: tuple[int, ...]  # the likeliest first; none for a value that says nothing
    listed: bool = False  # the first is the length of a list, with one item an example
    own: bool = False  # the batch states it
    disputed: bool = False  # the fields have no reading in common
    second: int | None = None  # the size of the first array's second axis

    @property
    def number(self) -> int:
        return self.readings[0] if self.readings else 1


_NONE = Count(())


def count(value: Any, depth: int = 0, above: tuple[int, ...] = ()) -> Count:
    """`value` is inside the containers `above`, of which `depth` are objects."""
    if value.__class__ in ATOMS or id(value) in above:
        return _NONE
    if not is_array(value) and (stated := _stated(value)) is not None:
        return Count((stated,), own=True)
    if shape := _shape(value):
        return Count(shape[:1], second=shape[1] if shape[1:] else None)
    if is_flat(value):
        fields = not above and isinstance(value, tuple) and set(map(type, value)) != {str}
        return Count((len(value),), listed=True) if value and not fields else _NONE
    items = contents(value, depth) or {}
    inside = depth + is_object(value), (*above, id(value))
    if "input_ids" in items and _shape(items["input_ids"]):
        return count(items["input_ids"])  # beside it, images come as patches, and so on
    private = "_" if is_object(value) else ()
    parts = [x for name, x in items.items() if is_array(x) or not str(name).startswith(private)]
    # A named tuple holds fields, and so does a tuple that is the whole batch.
    may_list = isinstance(value, SEQUENCES) and not hasattr(value, "_fields")
    may_list = may_list and (bool(above) or not isinstance(value, tuple))
    may_list = may_list and len(set(map(_kind, parts))) == 1
    if may_list and _is_opaque(parts[0]):
        return Count((len(parts),), listed=True)
    if any(map(_shape, parts)):  # beside arrays, an object without any only describes the batch
        parts = [x for x in parts if not _is_opaque(x) or _has_arrays(x, inside[0])]
    found = _agreed([count(part, *inside) for part in parts])
    if may_list:
        return _or_listed(found, parts, nested=bool(above))
    if is_object(value) and isinstance(value, Sized) and not found.own:
        with suppress(TypeError):  # as a scalar array raises
            # An object that can be unpacked gives the number of its fields.
            size = len(value)
            unpacks = isinstance(value, Iterable) and size == len(items)
            if not unpacks or size in found.readings or not found.readings:
                return Count((size,), own=not above)
    return found


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, dict):
        return ()
    if getattr(value.__class__, "is_nested", False) and value.is_nested:  # a ragged tensor
        return (value.size(0),)
    shape = getattr(value, "shape", ()) if hasattr(value.__class__, "shape") else ()
    return tuple(shape) if isinstance(shape, tuple) else ()


def _is_opaque(value: Any) -> bool:
    return is_object(value) and not _shape(value) and _stated(value) is None


def _has_arrays(value: Any, depth: int) -> bool:
    return any(map(is_array, (contents(value, depth) or {}).values()))


def _stated(value: Any) -> int | None:
    if value.__class__ in SEQUENCES or value.__class__ in ATOMS:
        return None
    if isinstance(value, tuple) and "batch_sizes" in getattr(value, "_fields", ()):
        return int(value.batch_sizes[0])  # type: ignore[attr-defined]  # a PackedSequence
    for name in _OWN:
        with suppress(AttributeError, KeyError):
            held = isinstance(value, Mapping) and name in value
            number = value[name] if held else getattr(value, name)
            if isinstance(number, Integral) and int(number) > 0:
                return int(number)
    return None


def _agreed(counts: list[Count]) -> Count:
    """The readings that all fields allow."""
    counts = [each for each in counts if each.readings]
    if own := [each for each in counts if each.own]:
        counts = own
    if not counts:
        return _NONE
    # A later array of length 1 is shared by all examples.
    counts[1:] = [each for each in counts[1:] if each.readings != (1,) or each.listed]
    first = next((each for each in counts if each.listed), counts[0])
    if common := tuple(n for n in first.readings if all(n in each.readings for each in counts)):
        listed = first.listed and common[0] == first.number
        disputed = all(each.disputed for each in counts)
        return Count(common, listed, first.own, disputed, counts[0].second)
    counts.sort(key=lambda each: each.listed)  # the first array decides: it is most often the input
    every = dict.fromkeys(n for each in counts for n in each.readings)
    return Count(tuple(every), disputed=True, second=counts[0].second)


def _or_listed(as_fields: Count, items: list[Any], nested: bool) -> Count:
    """A list of items that are alike may hold a batch's examples, or its fields."""
    size, first = len(items), items[0]
    if as_fields.own:
        return as_fields
    if as_fields.disputed or not as_fields.readings:
        # Two arrays may also be a source and a target, each with its time axis first.
        pair = size == 2 and not nested and len(_shape(first)) > 1
        return Count((size, *(as_fields.readings if pair else ())), listed=True)
    if _shape(first):
        shapes = {_shape(item) for item in items}
        images = len(shapes) > 1 and len(_shape(first)) == 3 and as_fields.number in (1, 3)
        listed = nested and (size == 1 or images)
    else:
        listed = nested and not isinstance(first, SEQUENCES)
        listed = listed or (
            nested if is_flat(first) and _is_one_kind(first) else _is_example(first)
        )
    readings = (size, *as_fields.readings) if listed else (*as_fields.readings, size)
    return Count(
        tuple(dict.fromkeys(readings)), listed, second=None if listed else as_fields.second
    )


def _kind(value: Any) -> object:
    if is_array(value):
        return value.__class__, value.dtype, value.ndim
    return frozenset(value) if isinstance(value, Mapping) else value.__class__


def _is_one_kind(flat: Any) -> bool:
    return len(set(map(type, flat))) == 1


def _is_example(value: Any) -> bool:
    """Whether it has a lone number or text, which collating would have made an array or a list."""
    return any(
        item is not None and (item.__class__ in ATOMS or (is_array(item) and not item.ndim))
        for item in (contents(value) or {}).values()
    )
