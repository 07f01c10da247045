"""Who writes what under torch.distributed, and whether the ranks agree.

Both follow from what the ranks tell each other alone. So they come out the same on every rank, errors included.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Offer(NamedTuple):
    name: str
    form: str
    """The dtype and shape, on which all ranks must agree."""
    nbytes: int
    alias_of: str | None
    mesh: tuple[int, ...]
    """The global ranks that hold parts of a DTensor. Empty for a plain tensor."""
    may_differ: bool


class Checksum(NamedTuple):
    name: str
    part: tuple[int, ...]
    """Which part of a DTensor it covers. Empty for a plain tensor."""
    digest: bytes
    may_differ: bool


class Plan:
    """A tensor goes to the least loaded rank that has it, with three exceptions.

    A DTensor waits until its whole mesh has offered it. What may differ goes to the lowest rank that has it, and so
    waits until no lower one can still offer it. An alias goes to the rank that wrote its first name, which can compare
    the two.
    """

    def __init__(self, ranks: Iterable[int], restored: frozenset[str]) -> None:
        self.unfinished = set(ranks)
        """The ranks that may have more to offer."""
        self._restored = restored
        self._load: Counter[int] = Counter()
        self._first_seen: dict[str, tuple[int, Offer]] = {}
        self._times_offered: Counter[str] = Counter()
        self._open: dict[str, dict[int, Offer]] = {}
        self._owners: dict[str, int] = {}
        self._checksums: dict[tuple[str, tuple[int, ...]], tuple[int, Checksum]] = {}

    def take(self, rank: int, offers: list[Offer], is_finished: bool) -> None:
        if is_finished:
            self.unfinished.discard(rank)
        for offer in offers:
            first_rank, first = self._first_seen.setdefault(offer.name, (rank, offer))
            if offer.form != first.form:
                raise ValueError(f"{offer.name!r} is {first.form} on rank {first_rank} but {offer.form} on rank {rank}")
            self._open.setdefault(offer.name, {})[rank] = offer
            self._times_offered[offer.name] += 1

    def assign(self) -> Iterator[tuple[str, int | None, str | None]]:
        """Yield each tensor that can be settled now, the rank that writes it if any must, and its earlier alias."""
        for name, holders in list(self._open.items()):
            first = self._first_seen[name][1]
            if absent := set(first.mesh) - holders.keys():
                if not self.unfinished:
                    raise ValueError(
                        f"the DTensor {name!r} has parts on ranks {sorted(absent)}, which did not pass it to this save"
                    )
            elif first.mesh or not first.may_differ or all(rank >= min(holders) for rank in self.unfinished):
                del self._open[name]
                yield name, *self._settle(first, holders)

    def may_have_a_replica(self, name: str, holder: int) -> bool:
        return self._times_offered[name] > 1 or bool(self.unfinished - {holder})

    def compare(self, rank: int, checksums: list[Checksum]) -> None:
        for checksum in checksums:
            first_rank, first = self._checksums.setdefault((checksum.name, checksum.part), (rank, checksum))
            if checksum.digest != first.digest and not (checksum.may_differ and first.may_differ):
                raise ValueError(
                    f"{checksum.name!r} has different values on ranks {first_rank} and {rank}, and a checkpoint can "
                    "hold only one. Give each rank's own tensors names of their own; if it is a buffer that may "
                    "differ, pass the model in place of its state dict"
                )

    def _settle(self, first: Offer, holders: dict[int, Offer]) -> tuple[int | None, str | None]:
        if first.name in self._owners:
            return None, None
        writers = list(first.mesh or holders)
        if first.may_differ:
            writers = [min(writers)]
        # Any one's word: a rank whose part is empty cannot see an alias.
        aliases = (offer.alias_of for offer in holders.values() if offer.alias_of is not None)
        alias_of = next((alias for alias in aliases if self._owners.get(alias) in writers), None)
        owner = min(writers, key=lambda rank: (self._load[rank], rank)) if alias_of is None else self._owners[alias_of]
        self._owners[first.name] = owner
        self._load[owner] += 0 if first.name in self._restored else first.nbytes
        return owner, alias_of
