"""Telling the user why a resume is not exact."""

from collections.abc import Collection, Mapping

from treadle._errors import logger, warn


class Notices:
    """About what `who`, the run or a hand-written loop, has changed. `fix` is the advice."""

    def __init__(self, who: str, fix: str) -> None:
        self._who, self._fix, self._said = who, fix, set[tuple[str, bool]]()

    def lost(self, lost: Mapping[str, str], *, resuming: bool) -> None:
        """Name each value that cannot be saved once, with the reason."""
        if new := [f"{k} ({why})" for k, why in lost.items() if (k, resuming) not in self._said]:
            self._said.update((key, resuming) for key in lost)
            what = f"a resume will not be exact, as the {self._who} has changed"
            if resuming:
                what = f"the resume is not exact, as the {self._who} had changed"
            names = ", ".join(new[:5]) + (f" and {len(new) - 5} more" if new[5:] else "")
            warn(f"{what} what a checkpoint cannot hold: {names}. {self._fix}")

    def lacking(self, keys: Collection[str]) -> None:
        if keys:
            why = "the resume is not exact: the saved %s had changed %s, which this one lacks"
            logger.warning(why, self._who, ", ".join(list(keys)[:5]))

    def rebuilt(self, now: Mapping[str, int], then: Mapping[str, int]) -> None:
        """Compare the checksums of the arrays that nothing saves."""
        if path := next((path for path in now if then.get(path, now[path]) != now[path]), None):
            logger.warning(
                "the resume is not exact: %s was built with other values than in the saved run. "
                "If it is drawn at random, set a seed.",
                path,
            )
