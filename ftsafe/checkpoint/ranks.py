"""A save under torch.distributed.

The ranks go in rounds. Each offers the next tensors of its source, about a shard's worth, and all see all offers.
From those every rank works out the same plan, and starts to write its share. While the disk is busy it takes the
checksums of what it offered, which the ranks compare at their next exchange.

A rank that fails keeps taking part until the next exchange, where everyone learns of it. So no rank is left waiting
in a collective, and rank 0 publishes only after all have reported their shards written.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ftsafe.checkpoint.aliases import is_distributed, local_part
from ftsafe.checkpoint.checksums import checksum_of
from ftsafe.checkpoint.other_saves import Saving, staging_in
from ftsafe.checkpoint.plan import Checksum, Offer, Plan
from ftsafe.checkpoint.shards import Shard, ShardOptions, ShardWriter
from ftsafe.checkpoint.source import Source
from ftsafe.checkpoint.staging import config_folder_in, index_name, publish


def save_on_ranks(tensors: Any, parse: Callable[[], tuple[Path, ShardOptions]], group: Any) -> Path:
    """`parse` gives the other arguments. It is called here, so that every rank hears of a bad one."""
    ranks = _Ranks(group)
    with ExitStack() as stack:
        fsync = False
        with ranks.deferring_errors():
            folder, options = parse()
            fsync = options.fsync
            stack.enter_context(Saving(folder))
        fsync = any(ranks.exchange(fsync).values())  # before a model's state_dict(), which may be a collective
        options = options._replace(fsync=fsync)

        opening = None
        with ranks.deferring_errors():
            source = Source(tensors, on_ranks=True)
            if ranks.is_first:
                staging = stack.enter_context(staging_in(folder))
                if source.model:
                    source.model.write_config(config_folder_in(staging))
                opening = staging.name, source.stem, source.restored
        staging_name, stem, restored = ranks.exchange(opening)[ranks.first]
        staging = folder / staging_name
        with ranks.deferring_errors():
            if not staging.is_dir():
                raise FileNotFoundError(f"all ranks must save to one shared folder, and {str(folder)!r} is not it")
        ranks.exchange(None)

        try:
            with ShardWriter(staging, options, restored, ranks.me) as writer:
                shards, ties = _write_all(source, writer, Plan(ranks.members, restored), ranks, options.max_size)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)  # rank 0 may have tried while this rank was still writing
            raise
        with ranks.deferring_errors():
            if ranks.is_first:
                publish(staging, stem, shards, ties, fsync)
    ranks.exchange(None)
    return folder / index_name(stem)


def _write_all(
    source: Source, writer: ShardWriter, plan: Plan, ranks: "_Ranks", size: int
) -> tuple[list[Shard], dict[str, str]]:
    """Write this rank's share, and return the shards and ties of all ranks."""
    held: dict[str, Any] = {}
    checksums: list[Checksum] = []
    while plan.unfinished:
        offers: list[Offer] = []
        is_finished = True
        with ranks.deferring_errors():
            if not ranks.has_failed:
                offers, is_finished = _next_offers(source, held, size)
        for rank, report in ranks.exchange((offers, is_finished, checksums)).items():
            plan.take(rank, *report[:2])
            plan.compare(rank, report[2])
        checksums = _write_round(offers, held, writer, plan, ranks)

    shards = []
    with ranks.deferring_errors():
        shards = writer.finish()
        source.check_unchanged()
    everyones_shards: list[Shard] = []
    everyones_ties: dict[str, str] = {}
    for rank, (its_shards, its_ties, its_checksums) in ranks.exchange((shards, writer.ties, checksums)).items():
        plan.compare(rank, its_checksums)
        everyones_shards += its_shards
        everyones_ties |= its_ties
    return everyones_shards, everyones_ties


def _next_offers(source: Source, held: dict[str, Any], size: int) -> tuple[list[Offer], bool]:
    """Return about `size` bytes' worth, and whether the source has ended."""
    offers = []
    for name, tensor, alias_of in source.entries:
        held[name] = tensor
        mesh = tuple(tensor.device_mesh.mesh.flatten().tolist()) if is_distributed(tensor) else ()
        nbytes = tensor.numel() * tensor.element_size()
        form = f"{tensor.dtype} {list(tensor.shape)}" + (f" over ranks {list(mesh)}" if mesh else "")
        offers.append(Offer(name, form, nbytes, alias_of, mesh, source.may_differ(name)))
        if (size := size - nbytes) <= 0:
            return offers, False
    return offers, True


def _write_round(
    offers: list[Offer], held: dict[str, Any], writer: ShardWriter, plan: Plan, ranks: "_Ranks"
) -> list[Checksum]:
    """Hand the writer what the plan can settle now, and return the checksums of this rank's `offers`."""
    replicas = [(offer, held[offer.name]) for offer in offers if plan.may_have_a_replica(offer.name, ranks.me)]
    for name, owner, alias_of in plan.assign():
        tensor = held.pop(name, None)
        if owner is not None and is_distributed(tensor):
            tensor = tensor.full_tensor()
        if owner == ranks.me and not ranks.has_failed:
            with ranks.deferring_errors():
                writer.add(name, tensor, alias_of)
    checksums = []
    with ranks.deferring_errors():
        if not plan.unfinished:
            writer.start_last_shard()
        for offer, tensor in replicas:
            if (part := _replicated_part(tensor)) is not None:
                checksums.append(Checksum(offer.name, part, checksum_of(local_part(tensor)), offer.may_differ))
    return checksums


def _replicated_part(tensor: Any) -> tuple[int, ...] | None:
    """Name the part of a tensor that this rank has, or return None if no other rank has the same part."""
    if not is_distributed(tensor):
        return ()
    is_replicated = [placement.is_replicate() for placement in tensor.placements]
    if not any(is_replicated) or (coordinate := tensor.device_mesh.get_coordinate()) is None:
        return None
    return tuple(-1 if is_copy else place for is_copy, place in zip(is_replicated, coordinate, strict=True))


class _Ranks:
    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(f"group must be a process group that this rank belongs to, not {group!r}")
        self._group = group
        self.members: list[int] = dist.get_process_group_ranks(group)
        self._error: BaseException | None = None
        self.me: int = dist.get_rank()
        self.first = self.members[0]
        self.is_first = self.me == self.first

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    @contextmanager
    def deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # sys.exit() and Ctrl-C too: the next exchange raises it
            self._error = self._error or error

    def exchange(self, value: Any) -> dict[int, Any]:
        """Return every rank's value, or raise on every rank if any has failed."""
        failure = self._error and f"{type(self._error).__name__}: {self._error}"
        reports: list[Any] = [None] * len(self.members)
        dist.all_gather_object(reports, (failure, value), group=self._group)
        if self._error is not None:
            raise self._error
        for rank, (failure, _) in zip(self.members, reports, strict=True):
            if failure:
                raise RuntimeError(f"save_sharded failed on rank {rank}: {failure}")
        return {rank: value for rank, (_, value) in zip(self.members, reports, strict=True)}
