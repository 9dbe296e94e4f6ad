"""The names of structures that may be stored. A file's name may not, since it is often the patient's."""

from collections.abc import Collection
from itertools import count


class NameFromFile(str):
    """A structure's name that was taken from a file's. It serves in memory, and is never written."""

    __slots__ = ()


def storable_names(names: Collection[str]) -> list[str]:
    """`names` in their order, with "structure2" in place of a second one that came from a file's name."""
    taken = {name.casefold() for name in names if not isinstance(name, NameFromFile)}
    stored = []
    for place, name in enumerate(names, 1):
        free = (own for number in count(place) if (own := f"structure{number}") not in taken)
        stored.append(next(free) if isinstance(name, NameFromFile) else name)
        taken.add(stored[-1])
    return stored
