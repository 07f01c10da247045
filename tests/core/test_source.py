import argparse
import asyncio.base_events
import inspect
import logging

import pytest

from ftsafe._patching.source import verified_tree

pytestmark = pytest.mark.every_stack


@pytest.mark.parametrize("owner", [logging, argparse.HelpFormatter, asyncio.base_events.BaseEventLoop])
def test_unchanged_functions_of_many_shapes_are_recognised(owner):
    functions = [
        function
        for function in vars(owner).values()
        if inspect.isfunction(function) and not inspect.iscoroutinefunction(function)
        if function.__code__.co_name != "<lambda>"
        # A private name is mangled by its class, so such a method is refused, which is safe.
        if not any("__" in name.strip("_") for name in function.__code__.co_names)
    ]
    assert len(functions) > 15
    assert [verified_tree(function.__code__).name for function in functions] == [f.__code__.co_name for f in functions]
