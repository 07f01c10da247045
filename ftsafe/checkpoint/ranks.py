"""Who writes what under torch.distributed.

The ranks go in rounds. Each offers the next tensors of its source, about a shard's worth, and all see all offers.
From those every rank works out the same plan: a tensor goes to the least loaded rank that has it. A DTensor waits
until its whole mesh has offered it, and is then gathered. An alias goes to the rank that wrote its first name, which
can compare the two.

A rank that fails keeps taking part until the next exchange, where everyone learns of it. So no rank is left waiting
in a collective, and rank 0 publishes only after all have reported their shards written.
"""

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from ftsafe.checkpoint.other_saves import staging_in
from ftsafe.checkpoint.shards import ShardOptions, ShardWriter
from ftsafe.checkpoint.source import Entry, entries_of, is_distributed
from ftsafe.checkpoint.staging import publish


class Offer(NamedTuple):
    name: str
    form: str
    """The dtype and shape, on which all ranks must agree."""
    nbytes: int
    alias_of: str | None
    mesh: tuple[int, ...]
    """The global ranks that hold parts of a DTensor. Empty for a plain tensor."""


def save_on_ranks(tensors: Any, folder: Path, options: ShardOptions, group: Any) -> None:
    ranks = _Ranks(group)
    with ExitStack() as stack:
        staging_name = ""
        with ranks.deferring_errors():
            if ranks.is_first:
                staging_name = stack.enter_context(staging_in(folder)).name
        staging = folder / ranks.exchange(staging_name)[ranks.first]
        with ranks.deferring_errors():
            if not staging.is_dir():
                raise FileNotFoundError(f"all ranks must save to one shared folder, and {str(folder)!r} is not it")
        ranks.exchange(None)

        plan, shards = _Plan(), []
        try:
            with ShardWriter(staging, options, ranks.me) as writer:
                _write_share(entries_of(tensors, on_ranks=True), writer, plan, ranks, options.max_size)
                with ranks.deferring_errors():
                    shards = writer.finish()
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)  # rank 0 may have tried while this rank was still writing
            raise
        shares = ranks.exchange((shards, writer.ties)).values()
        everyones_shards = [shard for share, _ in shares for shard in share]
        ties = {name: first for _, share in shares for name, first in share.items()}
        with ranks.deferring_errors():
            if ranks.is_first:
                publish(staging, everyones_shards, ties, options.fsync)
    ranks.exchange(None)


def _write_share(entries: Iterator[Entry], writer: ShardWriter, plan: "_Plan", ranks: "_Ranks", size: int) -> None:
    held: dict[str, Any] = {}
    while True:
        offers = []
        with ranks.deferring_errors():
            if not ranks.has_failed:
                offers = _next_offers(entries, held, size)
        everyones_offers = ranks.exchange(offers)
        if not any(everyones_offers.values()):
            return plan.check_complete()
        for name, owner, alias_of in plan.assign(everyones_offers):
            tensor = held.pop(name, None)
            if owner is not None and is_distributed(tensor):
                tensor = tensor.full_tensor()
            if owner == ranks.me and not ranks.has_failed:
                with ranks.deferring_errors():
                    writer.add(name, tensor, alias_of)


def _next_offers(entries: Iterator[Entry], held: dict[str, Any], size: int) -> list[Offer]:
    offers = []
    for name, tensor, alias_of in entries:
        held[name] = tensor
        mesh = tuple(tensor.device_mesh.mesh.flatten().tolist()) if is_distributed(tensor) else ()
        nbytes = tensor.numel() * tensor.element_size()
        form = f"{tensor.dtype} {list(tensor.shape)}" + (f" over ranks {list(mesh)}" if mesh else "")
        offers.append(Offer(name, form, nbytes, alias_of, mesh))
        if (size := size - nbytes) <= 0:
            break
    return offers


class _Plan:
    """Depends only on the offers, so it comes out the same on every rank, errors included."""

    def __init__(self) -> None:
        self._load: Counter[int] = Counter()
        self._first_seen: dict[str, tuple[int, Offer]] = {}
        self._open: dict[str, dict[int, Offer]] = {}
        self._owners: dict[str, int] = {}

    def assign(self, offers_by_rank: dict[int, list[Offer]]) -> Iterator[tuple[str, int | None, str | None]]:
        """Yield each tensor that can be settled now, the rank that writes it if any must, and its earlier alias."""
        for rank, offers in offers_by_rank.items():
            for offer in offers:
                first_rank, first = self._first_seen.setdefault(offer.name, (rank, offer))
                if offer.form != first.form:
                    raise ValueError(
                        f"{offer.name!r} is {first.form} on rank {first_rank} but {offer.form} on rank {rank}"
                    )
                self._open.setdefault(offer.name, {})[rank] = offer
        for name, holders in list(self._open.items()):
            if holders.keys() >= set(self._first_seen[name][1].mesh):
                del self._open[name]
                yield name, *self._settle(name, holders)

    def check_complete(self) -> None:
        for name, holders in self._open.items():
            absent = sorted(set(self._first_seen[name][1].mesh) - holders.keys())
            raise ValueError(f"the DTensor {name!r} has parts on ranks {absent}, which did not pass it to this save")

    def _settle(self, name: str, holders: dict[int, Offer]) -> tuple[int | None, str | None]:
        if name in self._owners:
            return None, None
        for offer in holders.values():  # any one's word: a rank whose part is empty cannot see an alias
            if offer.alias_of is not None and self._owners.get(offer.alias_of) in holders:
                self._owners[name] = self._owners[offer.alias_of]
                return self._owners[name], offer.alias_of
        first = self._first_seen[name][1]
        owner = self._owners[name] = min(first.mesh or holders, key=lambda rank: (self._load[rank], rank))
        self._load[owner] += first.nbytes
        return owner, None


class _Ranks:
    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(f"group must be a process group that this rank belongs to, not {group!r}")
        self._group = group
        self._members: list[int] = dist.get_process_group_ranks(group)
        self._error: Exception | None = None
        self.me: int = dist.get_rank()
        self.first = self._members[0]
        self.is_first = self.me == self.first

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    @contextmanager
    def deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    def exchange(self, value: Any) -> dict[int, Any]:
        """Return every rank's value, or raise on every rank if any has failed."""
        failure = self._error and f"{type(self._error).__name__}: {self._error}"
        reports: list[Any] = [None] * len(self._members)
        dist.all_gather_object(reports, (failure, value), group=self._group)
        if self._error is not None:
            raise self._error
        for rank, (failure, _) in zip(self._members, reports, strict=True):
            if failure:
                raise RuntimeError(f"save_sharded failed on rank {rank}: {failure}")
        return {rank: value for rank, (_, value) in zip(self._members, reports, strict=True)}
