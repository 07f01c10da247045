"""The names of the methods and functions that change their first operand. It is all that is known of code in C."""

ACCUMULATING = {"append", "appendleft", "extend", "extendleft", "insert", "add_", "sub_", "mul_", "lerp_", "addcmul_"}
_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
IN_PLACE = {f"__i{name}__" for name in _OPERATORS}
_SPECIAL = {"__setitem__", "__delitem__", "__setattr__", "__delattr__", "__next__", *IN_PLACE}
_METHODS = (
    {*ACCUMULATING, *_SPECIAL, "pop", "popleft", "popitem", "remove", "clear", "add", "discard", "update", "rotate"}
    | {"setdefault", "move_to_end", "sort", "reverse", "subtract", "fill", "put", "resize", "partition", "itemset"}
    | {"difference_update", "intersection_update", "symmetric_difference_update", "setfield", "module_load"}
    | {"send", "seed", "setstate", "manual_seed", "set_state", "frombytes", "fromlist", "__setstate__", "add_module"}
)
_FUNCTIONS = (
    {*_SPECIAL, *(f"i{name}" for name in _OPERATORS), "setattr", "delattr", "next", "setitem", "delitem", "shuffle"}
    | {"heappush", "heappop", "heapify", "heapreplace", "heappushpop", "insort", "insort_left", "insort_right"}
    | {"copyto", "put", "putmask", "place", "fill_diagonal", "put_along_axis", "swap_tensors"}
)


def is_in_place(name: str) -> bool:
    """torch's convention, as in `add_` and `_foreach_add_`."""
    return name.endswith("_") and not name.endswith("__") and name not in ("_", "and_", "or_", "not_", "is_")


def changes_its_receiver(name: str) -> bool:
    return name in _METHODS or is_in_place(name)


def changes_its_argument(name: str) -> bool:
    return name in _FUNCTIONS or is_in_place(name)
