import inspect
import itertools
import pickle
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest

from ftsafe._errors import ShimError
from ftsafe._patching.patch import Patch, expect

pytestmark = pytest.mark.every_stack


def greet(name: str, *, mark="!"):
    return f"hello {name}{mark}"


def tagged(tag):
    return lambda original: lambda *args, **kwargs: f"{tag}({original(*args, **kwargs)})"


def test_reroute_reaches_aliases_and_keeps_identity_signature_and_source():
    alias, code, signature, source = greet, greet.__code__, inspect.signature(greet), inspect.getsource(greet)
    patch = Patch()
    patch.redirect(SimpleNamespace(greet=greet), "greet", tagged("a"))
    assert alias("you") == "a(hello you!)"
    assert (inspect.signature(greet), inspect.getsource(greet)) == (signature, source)
    assert pickle.loads(pickle.dumps(greet)) is greet
    patch.undo()
    assert (greet.__code__, vars(greet)) == (code, {})


def test_reroute_context_reaches_a_function_decorated_earlier():
    events = []

    @contextmanager
    def block():
        events.append("stock")
        yield

    @block()
    def decorated():
        return events.pop()

    @contextmanager
    def replacement():
        events.append("shimmed")
        yield

    patch = Patch()
    patch.redirect_context(SimpleNamespace(block=block), "block", lambda stock: replacement)
    assert decorated() == "shimmed"
    patch.undo()
    assert decorated() == "stock"


@pytest.mark.parametrize("how", ["wrap", "redirect"])
@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_stacked_patches_come_off_in_any_order(how, order):
    class Owner:
        @classmethod
        def name(cls):
            return __class__.__name__  # a free variable, which the new code must match

    original, code = Owner.name.__func__, Owner.name.__code__
    patches = {tag: Patch() for tag in "abc"}
    for tag, patch in patches.items():
        getattr(patch, how)(Owner, "name", tagged(tag))
    for gone in order:
        patches.pop(gone).undo()
        assert Owner.name() == "".join(f"{tag}(" for tag in reversed(patches)) + "Owner" + ")" * len(patches)
    assert Owner.name.__code__ is code or how == "wrap"
    cleaner = Patch()  # a retired wrapper that was on top goes with the next undo
    cleaner.wrap(Owner, "name", tagged("d"))
    cleaner.undo()
    assert Owner.name.__func__ is original


def test_undo_under_someone_elses_patch_leaves_theirs_and_passes_through():
    owner, patch = SimpleNamespace(greet=greet), Patch()
    patch.wrap(owner, "greet", tagged("ours"))
    with mock.patch.object(owner, "greet", tagged("theirs")(owner.greet)):
        patch.undo()
        assert owner.greet("you") == "theirs(hello you!)"
    assert owner.greet("you") == "hello you!"


def test_a_missing_or_changed_target_is_named():
    owner = SimpleNamespace(greet=greet, __name__="library")
    with pytest.raises(ShimError, match=r"library\.gone does not exist"):
        Patch().wrap(owner, "gone", tagged("a"))
    with pytest.raises(ShimError, match="no longer uses environ"):
        expect(owner, "greet", "environ")
    with pytest.raises(ShimError, match="no longer a @contextmanager"):
        Patch().redirect_context(owner, "greet", tagged("a"))


def test_a_redirect_of_anothers_original_may_end_in_any_order():
    from ftsafe._patching.redirect import Redirect, unredirected

    def function():
        return "stock"

    def opened(target, word):
        (redirect := Redirect(target)).open(lambda: f"{word} {redirect.original()}")
        return redirect

    first = opened(function, "first")
    inner, second = opened(unredirected(function), "inner"), opened(function, "second")
    inner.close()
    third, inner = opened(function, "third"), opened(unredirected(function), "inner")
    assert function() == "third second first inner stock"
    for redirect in (third, second, first):
        redirect.close()
    assert function() == "inner stock"
    inner.close()
    assert function() == "stock"
