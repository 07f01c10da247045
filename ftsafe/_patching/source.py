"""A function's syntax tree, trusted only if it compiles to the code that is running.

The file on disk may be missing, or may have changed since the import. Rewriting that would run code which
the user never imported.
"""

import __future__

import ast
import dis
import inspect
from bisect import bisect_left
from types import CodeType
from typing import Any

from ftsafe._process.interrupts import pass_on_interruption

# Compiled alone, a function differs from itself compiled in its module in how it calls `imported.name()`.
_IGNORED_STEPS = {"PUSH_NULL", "EXTENDED_ARG", "NOP", "NOT_TAKEN"}
_CO_NESTED = inspect.CO_NESTED | getattr(inspect, "CO_METHOD", 0)


class SourceUnusable(Exception):
    pass


def verified_tree(code: CodeType) -> ast.FunctionDef:
    """Return the definition that `code` was compiled from, with its real line numbers and no decorators."""
    try:
        lines, first_line = inspect.getsourcelines(code)
        is_indented = lines[0][0].isspace()  # dedenting would change its multi-line strings
        tree: Any = ast.parse("if True:\n" * is_indented + "".join(lines)).body[0]
    except (OSError, SyntaxError, IndexError, ValueError) as error:
        pass_on_interruption(error)
        raise SourceUnusable(f"its source cannot be read ({error})") from None
    ast.increment_lineno(tree, first_line - 1 - is_indented)
    tree = tree.body[0] if is_indented else tree
    if isinstance(tree, ast.FunctionDef) and tree.name == code.co_name:
        tree.decorator_list = []
        if _fingerprint(compile_like(tree, code)) == _fingerprint(code):
            return tree
    raise SourceUnusable(f"its source in {code.co_filename} differs from the running code")


def compile_like(tree: ast.FunctionDef, code: CodeType) -> CodeType:
    """Compile a definition in the surroundings that `code` had: its file, future flags and free variables."""
    # The outer function declares the name global, or a recursive call would become a free variable.
    declaration = "pass" if tree.name in code.co_freevars else f"global {tree.name}"
    module: Any = ast.parse(f"def outer({', '.join(code.co_freevars)}): {declaration}")
    module.body[0].body.append(tree)
    flags = code.co_flags & __future__.annotations.compiler_flag
    try:
        compiled = compile(ast.fix_missing_locations(module), code.co_filename, "exec", flags, dont_inherit=True)
    except SyntaxError as error:
        raise SourceUnusable(f"its source does not compile alone ({error.msg})") from None
    return _nested(_nested(compiled, "outer"), tree.name).replace(co_qualname=code.co_qualname)


def _nested(code: CodeType, name: str) -> CodeType:
    return next(inner for inner in code.co_consts if isinstance(inner, CodeType) and inner.co_name == name)


def _fingerprint(code: CodeType) -> object:
    """Everything that decides what the code does, and nothing that depends on where it was compiled."""
    bytecode: Any = dis.Bytecode(code)
    steps = [step for step in bytecode if step.opname not in _IGNORED_STEPS]
    offsets = [step.offset for step in steps]

    def operand(step: dis.Instruction) -> object:
        if step.opcode in dis.hasjrel:
            return bisect_left(offsets, step.argval)
        if isinstance(step.argval, CodeType):
            return _fingerprint(step.argval)
        return type(step.argval), step.argval

    return (
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & ~_CO_NESTED),
        (code.co_varnames, code.co_freevars),
        [(step.opname.replace("LOAD_METHOD", "LOAD_ATTR").replace("_BORROW", ""), operand(step)) for step in steps],
        [bisect_left(offsets, entry.target) for entry in bytecode.exception_entries],
    )
