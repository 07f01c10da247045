"""Settings of which the process has one that cannot be told apart by reader: a generator, the default dtype.

The first request to set one has the process's own, so a program with one flow of work is stock's. A request that sets
it while another that has is still open gets a private one, and so does its own request, if it is a worker.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from ftsafe._settings import callers
from ftsafe._settings.callers import Access, Spelling
from ftsafe._settings.flows import Chain, Flow, block_of, chain_for, clock, lock, setters
from ftsafe._sync.request import Block, call_seeing, current

Again = Callable[[], object]
"""Makes the same setting once more, on whichever one the caller sees."""


class Private:
    """One that the flows which have it in their scopes use in place of the process's."""

    def put_in_place(self, flow: Flow) -> None:
        """The flow's thread may not be the caller's."""
        raise NotImplementedError


class _Holding:
    def __init__(self, chain: Chain, private: Private | None, keys: set[Hashable], before: object) -> None:
        self.chain, self.flow, self.private, self.keys, self.before = chain, chain[0], private, keys, before
        self.stamp = next(clock)
        self.agains: dict[object, Again] = {}
        """The last call of each function that set it, in order."""
        self.has_moved: Callable[[], bool] = bool

    def is_used(self) -> bool:
        return self.flow.used_at > self.stamp or self.has_moved()


class Resource:
    outlasts = False
    """Whether a private value that its request has used is then left for everyone, as it would be on stock."""

    def __init__(self, spelling: Spelling, access: Access | None = None) -> None:
        self.spelling, self.access = spelling, access
        self._holdings: dict[Flow, _Holding] = {}

    def make_private(self) -> Private:
        raise NotImplementedError

    def watch(self) -> Callable[[], bool]:
        """Return a function that says whether the one that the caller sees has been used since."""
        return bool

    def is_given_by(self, block: Block) -> bool:
        """Say whether a block that is no flow has one of its own, as `ftsafe.rng` does."""
        return False

    def _is_another_blocks(self) -> bool:
        for block in current():
            if block.keeps(self.spelling.name) if isinstance(block, Flow) else self.is_given_by(block):
                return not isinstance(block, Flow)
        return False

    def is_held(self) -> bool:
        """Say whether an open request has set one, other than inside a block."""
        return any(block_of(each.chain) is None for each in self._holdings.copy().values())

    def set(
        self,
        again: Again,
        *,
        way: object = None,
        new: object = None,
        old: object = None,
        may_be_for_everyone: bool = True,
    ) -> Any:
        """Return `again()`, once the caller sees the one that it is to set.

        `way` tells apart the functions that each set a part of it. `new` and `old` show a restore.
        """
        if self._is_another_blocks():
            return again()
        callers.open_block_if_entering(self.spelling, self.access)
        chain = chain_for(self.spelling.name)
        if not (chain or self._holdings):
            return again()
        own = self._holdings.get(chain[0]) if chain else None
        if own and new is own.before is not None and not own.flow.is_block and callers.may_be_a_restore(self.spelling):
            result = again()
            with lock:  # what it saved may have been another request's
                for holding in filter(None, map(self._holdings.get, chain)):
                    if holding is own or (holding.agains is own.agains and holding.before is new):
                        self._drop(holding)
            return result
        is_for_everyone = bool(may_be_for_everyone and self._rivals(chain)) and callers.is_ordered_by_the_program()
        if not (chain or may_be_for_everyone):
            return again()
        with lock:
            holdings = self._take(chain, old, is_for_everyone)
        result, has_moved = again(), self.watch()
        agains = {**{each: call for each, call in (own.agains if own else {}).items() if each != way}, way: again}
        for holding in holdings:
            holding.agains, holding.has_moved = agains, has_moved
        return result

    def _take(self, chain: Chain, before: object, is_for_everyone: bool) -> list[_Holding]:
        self._replace(chain, only_used=False)
        if is_for_everyone:
            self._replace(chain[-1:] if block_of(chain) else (), only_used=True)
        rivals, private = self._rivals(chain), self._seen_by(chain)
        has_it_alone = (
            bool(chain) and chain[0] in self._holdings and all(each.private is not private for each in rivals)
        )
        is_new_block = block_of(chain) is not None and chain[-1] not in self._holdings
        if is_new_block or (rivals and not has_it_alone):
            private = self.make_private()
        own = [at for at, flow in enumerate(chain) if not any(flow in each.chain for each in rivals)]
        return [self._hold(chain[at:], private, before) for at in own]

    def _hold(self, chain: Chain, private: Private | None, before: object) -> _Holding:
        flow = chain[0]
        former = self._holdings.get(flow)
        holding = _Holding(chain, private, former.keys if former else set(), former.before if former else before)
        if flow.is_open:
            if private is not None and not (former and former.private is private):
                keys = set(flow.values)
                private.put_in_place(flow)
                holding.keys |= flow.values.keys() - keys
            self._holdings[flow], setters[flow] = holding, None
            flow.at_the_end[self.spelling.name] = partial(self._end, flow)
        return holding

    def _seen_by(self, chain: Chain) -> Private | None:
        return next((each.private for flow in chain if (each := self._holdings.get(flow)) and each.private), None)

    def _others(self, chain: Chain) -> list[_Holding]:
        block, holdings = block_of(chain), self._holdings.copy().values()
        return [each for each in holdings if each.flow not in chain and block_of(each.chain) is block]

    def _rivals(self, chain: Chain) -> list[_Holding]:
        return [each for each in self._others(chain) if chain and chain[0] not in each.chain]

    def _replace(self, chain: Chain, *, only_used: bool) -> None:
        """Have the flows that are a part of `chain` see its own again."""
        for other in self._others(chain):
            if (not chain or chain[0] in other.chain) and (not only_used or other.is_used()):
                self._drop(other)

    def _drop(self, holding: _Holding) -> None:
        self._holdings.pop(holding.flow, None)
        holding.flow.at_the_end.pop(self.spelling.name, None)
        for key in holding.keys:
            holding.flow.values.pop(key, None)

    def _end(self, flow: Flow, passes_on: bool) -> None:
        with lock:
            if (holding := self._holdings.get(flow)) is None:
                return
            self._drop(holding)
            outer = tuple(each for each in holding.chain[1:] if each.is_open)
            if flow.is_block or not passes_on or holding.private is None or holding.private is self._seen_by(outer):
                return
            if not holding.is_used():  # so it was meant for the others
                self._replace(outer, only_used=True)
            elif not self.outlasts:
                return
            seen = self._seen_by(outer)
            if any(each.private is seen for each in self._others(outer)):
                return
        for again in holding.agains.values():
            call_seeing(outer, again, (), {})
