"""The process's real environment, which C code reads and children inherit.

It shows the newest exported layer over each name. What other requests write to such a name is held back until the
layer ends, and every child is given its own request's view.
"""

import ctypes
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from ftsafe._overrides.environment_layers import Layer, all_variables, layer_over, own_layers, seen_through_layers
from ftsafe._patching.patch import Function, Patch
from ftsafe._process.fork import patching
from ftsafe._process.interrupts import pass_on_interruption
from ftsafe._sync.request import WhileInUse

_ENVIRONMENT_ARGUMENT = 5  # of `fork_exec`
_NO_SHELL = 127 << 8  # what C's `system` returns
_lock = patching  # held across a fork, so a child never finds the tables below half changed
_exported: list[Layer] = []  # oldest first
_held_back: dict[Any, Any] = {}
"""For each name that an exported layer has changed, what the real environment would hold without any."""


def export(layer: Layer, values: Mapping[Any, Any]) -> None:
    """Give `layer` these values, here too. Call `withdraw` afterwards, even if this raises."""
    with _lock:
        _exported.append(layer)
        real_environment.has_had_layers, real = True, _real_variables()
        cleared = dict.fromkeys([*all_variables.common, *_held_back] if layer.covers_all else [])
        for name, value in (cleared | dict(values)).items():
            real_environment.write(name, value)
            _held_back.setdefault(name, real.get(name))
            layer.values[name] = value


def withdraw(layer: Layer) -> None:
    with _lock:
        _exported[:] = [other for other in _exported if other is not layer]
        for name in list(_held_back):
            heir = next((other for other in reversed(_exported) if other.covers(name)), None)
            if heir is None:
                real_environment.write(name, _held_back.pop(name))
            else:
                real_environment.write(name, heir.values.get(name))


def _real_variables() -> dict[Any, Any]:
    """Read the process's own list, which also has what C code and `os.putenv` have set."""
    if os.name != "posix":
        return all_variables.common.copy()  # type: ignore[no-any-return]
    entries: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.pythonapi, "environ")
    variables: dict[bytes, bytes] = {}
    for entry in entries or ():
        if entry is None:
            break
        name, _, value = entry.partition(b"=")
        variables.setdefault(name, value)
    return variables


def _own_variables() -> dict[Any, Any]:
    """Return what the real environment would hold if the calling request were alone."""
    with _lock:
        if own_layers()[::-1] == _exported:  # then what C code has set inside the block counts too
            return _real_variables()
        return seen_through_layers(_real_variables() | _held_back)


class _RealEnvironment(WhileInUse):
    """Stands at each place where Python writes the real environment, or hands it on."""

    has_had_layers = False

    def put_in_place(self) -> None:
        self._patch, self._put, self._unset = Patch(), os.putenv, os.unsetenv
        places: list[tuple[Any, str, Callable[[Function], Function]]] = [
            (os, "putenv", _writing),
            (os, "unsetenv", _writing),
            (os, "_clearenv", _clearing),
            (os, "_create_environ", _reloading),
        ]
        if os.name == "posix":
            places += [(subprocess, "_fork_exec", _forking), (sys.modules["_posixsubprocess"], "fork_exec", _forking)]
            places += [(os, "posix_spawn", _spawning), (os, "posix_spawnp", _spawning), (os, "system", _in_a_shell)]
        for owner, name, decorator in places:
            if hasattr(owner, name):
                self._patch.wrap(owner, name, decorator)
                vars(owner)[name].__module__ = owner.__name__  # where pickle looks, as in `pool.map(os.system, ...)`

    def take_away(self) -> None:
        self._patch.undo()

    def write(self, name: Any, value: Any) -> None:
        if value is None:
            self._unset(name)
        else:
            self._put(name, value)


real_environment = _RealEnvironment()


def _writing(stock: Function) -> Function:
    def write(name: Any, /, *value: Any) -> None:
        key, *encoded = map(_encoded, (name, *value))
        if os.name == "posix" and (not key or b"=" in key or b"\0" in b"".join([key, *encoded])):
            stock(name, *value)  # raises
        with _lock:
            if (layer := layer_over(key)) is not None and not layer.is_exported:
                return
            if layer is None and any(other.covers(key) for other in _exported):
                _held_back[key] = encoded[0] if encoded else None
                return
            if layer is not None and key not in _held_back:
                _held_back[key] = _real_variables().get(key)
            stock(name, *value)

    return write


def _encoded(text: Any) -> Any:
    return os.fsencode(text) if os.name == "posix" else text


def _clearing(stock: Function) -> Function:
    def clear() -> None:
        with _lock:
            if not _exported and not own_layers():
                stock()
                return
            for name in _own_variables():
                os.unsetenv(name)

    return clear


def _reloading(stock: Function) -> Function:
    return lambda: _own_variables() if _exported or own_layers() else stock()


def _is_alone() -> bool:
    """Say whether the real environment is the caller's view, and no other thread can change that meanwhile."""
    return threading.active_count() == 1 and own_layers()[::-1] == _exported


def _forking(stock: Function) -> Function:
    def fork_exec(*args: Any) -> Any:
        # A `preexec_fn` may set variables. It runs after the hooks of `os.fork`, which end other requests' layers.
        if args[_ENVIRONMENT_ARGUMENT] is not None or _is_alone() or any(map(callable, args)):
            return stock(*args)
        entries = [b"=".join(variable) for variable in _own_variables().items()]
        return stock(*args[:_ENVIRONMENT_ARGUMENT], entries, *args[_ENVIRONMENT_ARGUMENT + 1 :])

    return fork_exec


def _spawning(stock: Function) -> Function:
    def posix_spawn(path: Any, arguments: Any, variables: Any, /, **options: Any) -> Any:
        return stock(
            path, arguments, _own_variables() if variables is None and not _is_alone() else variables, **options
        )

    return posix_spawn


def _in_a_shell(stock: Function) -> Function:
    def system(command: Any) -> Any:
        # C's `system` takes no environment. The stand-in does not ignore Ctrl-C as it does, so it is used sparingly.
        if not real_environment.has_had_layers or _is_alone():
            return stock(command)
        try:
            child = os.posix_spawn("/bin/sh", ["sh", "-c", command], _own_variables())
        except OSError as error:
            pass_on_interruption(error)
            if error.errno is None:  # from a signal's handler
                raise
            return _NO_SHELL
        try:
            return os.waitpid(child, 0)[1]
        except ChildProcessError:  # the program ignores SIGCHLD
            return -1

    return system
