"""The tree that modules and parameters form, and how initialisers are handed down it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from treadle import ConfigError

from .initializers import Initializer


class Member:
    """A place in a model's tree. A parameter is a leaf."""

    __slots__ = ()

    def _members(self) -> Iterator[tuple[str, Member]]:
        """The direct members and their names."""
        return iter(())

    def _initializers(self) -> Mapping[str, Initializer]:
        """What its members inherit, by role."""
        return {}

    def _inherit_from(self, initializers: Mapping[str, Initializer]) -> None:
        """Take the initialisers of the enclosing module."""

    def _adopt_members(self, added: list[tuple[str, Member]]) -> None:
        """Hand initialisers to new members alone, so that adding n of them takes linear time."""
        if passed := self._initializers():
            for named in added:
                member: Member = named[1]
                member._inherit_from(passed)
            self._walk_members(added)

    def _walk_members(
        self, members: Iterable[tuple[str, Member]] | None = None
    ) -> dict[str, Member]:
        """Itself, under "", and all below it by path; or just these members and all below them.

        It goes depth first. What is shared keeps its first path.
        """
        found: dict[str, Member] = {}
        todo = [("", self)] if members is None else list(members)[::-1]
        seen = set() if members is None else {id(self)}  # a member may refer back to it
        while todo:
            named = todo.pop()
            path = named[0]
            member: Member = named[1]
            if id(member) in seen:
                continue
            if path in found:
                raise ConfigError(f"two members of the model have the path {path!r}; rename one")
            seen.add(id(member))
            found[path] = member
            if children := list(member._members()):
                passed, prefix = member._initializers(), path and f"{path}/"
                todo.extend([(prefix + name, each) for name, each in reversed(children)])
                # Every walk hands initialisers down, so late additions to a list get them too.
                for named in children if passed else ():
                    child: Member = named[1]
                    if id(child) not in seen:
                        child._inherit_from(passed)
        return found
