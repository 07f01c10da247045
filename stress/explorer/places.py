"""Where a thread can be stopped: before a line, and before the store of a line that reads what it writes.

A place's key depends only on its own function, so it means the same in another process and survives edits
elsewhere in the file. Everything is read from bytecode, because the source may not exist.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from opcode import opname
from types import CodeType
from zlib import crc32

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_HERE = os.path.dirname(__file__)
_OWN_FILES = (_HERE + os.sep, *(os.path.join(os.path.dirname(_HERE), name) for name in ("trial.py", "watch.py")))

_PLUMBING = {"threading", "queue", "concurrent", "multiprocessing", "importlib", "logging", "contextlib"}
"""Trusted to be thread-safe, so never preempted, but able to block a thread or wake one."""
_INERT = {
    *("_weakrefset", "weakref", "abc", "typing", "annotationlib", "re", "enum", "inspect", "linecache", "tokenize"),
    *("traceback", "ast", "dis", "posixpath", "genericpath", "pathlib", "json", "codecs", "encodings", "zipimport"),
}
_PRIVATE_WORK = {("copy", "deepcopy"), ("copy", "_keep_alive"), ("os", "encode"), ("os", "decode")}
"""Busy functions of the standard library that touch nothing shared."""

_WITH = {"BEFORE_WITH", "LOAD_SPECIAL", "WITH_EXCEPT_START"}
_WAKING_WORDS = ("release", "unlock", "put", "__exit__", "write", "send", "close")
_NAME_SHIFTS = {"LOAD_ATTR": 1, "LOAD_GLOBAL": 1, "STORE_ATTR": 0, "STORE_GLOBAL": 0, "DELETE_ATTR": 0}
_LOAD_FOR = {"STORE_ATTR": "LOAD_ATTR", "STORE_GLOBAL": "LOAD_GLOBAL", "STORE_DEREF": "LOAD_DEREF"}
_OBJECT_WRITES = {"STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_DEREF"}

WRITES_OBJECT, WRITES_GLOBAL = 1, 2


@dataclass(eq=False, slots=True)
class Place:
    file: str = ""
    line: int = 0
    function: str = ""
    key: int = 0
    is_store: bool = False
    heat: int = 0
    """What the line seems to write. It only decides which schedules are tried first."""
    may_wake: bool = False
    sleeps: bool = False


@dataclass(slots=True)
class CodePlaces:
    code: CodeType
    """Kept alive, so that its id stays its own."""
    is_plumbing: bool = False
    lines: dict[int, Place] = field(default_factory=dict)
    stores: dict[int, Place] = field(default_factory=dict)
    """By instruction offset."""


@dataclass(slots=True)
class _Line:
    names: set[str] = field(default_factory=set)
    loads: set[tuple[str, object]] = field(default_factory=set)
    stores: list[int] = field(default_factory=list)
    heat: int = 0
    has_with: bool = False


def is_own(file: str) -> bool:
    return file.startswith(_OWN_FILES)


def folders_of(places: Iterable[Place]) -> set[str]:
    """Return the folders of the places that are not in the standard library."""
    files = {place.file for place in places}
    return {os.path.dirname(file) for file in files if _standard_module(file) in ("", "site-packages")}


def places_in(code: CodeType, known: dict[tuple[str, int], Place]) -> CodePlaces:
    """`known` gives a function that is compiled twice the same places both times."""
    file = code.co_filename
    module = _standard_module(file)
    if module in _PLUMBING:
        return CodePlaces(code, is_plumbing=True)
    places = CodePlaces(code)
    if module in _INERT or is_own(file) or file == "<ftsafe route>":
        return places
    if (module, code.co_name) in _PRIVATE_WORK:
        return places

    prefix = f"{os.path.basename(file)} {code.co_qualname}"
    for number, line in _read_lines(code).items():
        names = " ".join(sorted(line.names))
        heat = WRITES_GLOBAL if any(map(_suggests_global_write, line.names)) else line.heat
        may_wake = line.has_with or any(word in names for word in _WAKING_WORDS)
        for part, offset in enumerate([None, *line.stores]):
            key = crc32(f"{prefix} {number - code.co_firstlineno} {names} {part}".encode(errors="replace"))
            place = Place(file, number, code.co_qualname, key, bool(part), heat, may_wake, "sleep" in line.names)
            place = known.setdefault((file, key + (number << 32)), place)
            if offset is None:
                places.lines[number] = place
            else:
                places.stores[offset] = place
    return places


def _standard_module(file: str) -> str:
    if file.startswith("<frozen "):
        return file[8:-1].partition(".")[0]
    if file.startswith(_STANDARD_LIBRARY):
        return file[len(_STANDARD_LIBRARY) :].partition(os.sep)[0].removesuffix(".py")
    return ""


def _suggests_global_write(name: str) -> bool:
    return name in ("environ", "putenv", "unsetenv", "setattr", "delattr") or name.startswith(("set_", "_set_"))


def _read_lines(code: CodeType) -> dict[int, _Line]:
    lines: dict[int, _Line] = {}
    is_constructor = code.co_name == "__init__"
    from_global = False  # whether the value on top of the stack is a global, or an attribute of one
    for number, offset, operation, argument in _instructions(code):
        line = lines.get(number) or lines.setdefault(number, _Line())
        subject: object = argument
        if operation in _NAME_SHIFTS:
            subject = name = code.co_names[argument >> _NAME_SHIFTS[operation]]
            line.names.add(name)
        if operation in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF"):
            line.loads.add((operation, subject))
        elif operation in ("BINARY_SUBSCR", "BINARY_OP"):  # 3.14 folds the first into the second
            line.loads.add(("item", None))
        elif operation in _WITH:
            line.has_with = True
        elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL") or (operation == "STORE_ATTR" and from_global):
            line.heat = WRITES_GLOBAL
        elif operation in _OBJECT_WRITES and not is_constructor:
            line.heat = line.heat or WRITES_OBJECT
        if (_LOAD_FOR.get(operation), subject) in line.loads or (
            operation == "STORE_SUBSCR" and ("item", None) in line.loads
        ):
            line.stores.append(offset)
        from_global = operation == "LOAD_GLOBAL" or (from_global and operation == "LOAD_ATTR")
    return lines


def _instructions(code: CodeType) -> Iterator[tuple[int, int, str, int]]:
    """Yield (line, offset, operation, argument). `dis` would take longer than the whole search."""
    raw, extension = code.co_code, 0
    for start, end, number in code.co_lines():
        for offset in range(start, end, 2):
            if raw[offset]:  # zero is an inline cache entry
                operation, argument = opname[raw[offset]], raw[offset + 1] | extension
                extension = argument << 8 if operation == "EXTENDED_ARG" else 0
                if number is not None and not extension:
                    yield number, offset, operation, argument
