"""The oracle is torch itself, under a real `set_default_dtype`."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ftsafe
from ftsafe.stress.trial import identical
from support import elsewhere

pytestmark = pytest.mark.every_stack
DTYPES = [torch.bfloat16, torch.float16, torch.float64]
INTEGERS = torch.arange(1, 300)


class Tagged(torch.Tensor):
    pass


@contextmanager
def really(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def outcome(block, make):
    torch.manual_seed(0)
    with block, warnings.catch_warnings(action="ignore"):
        try:
            return make(), torch.rand(1, dtype=torch.float32)
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError, AttributeError):
            return None


def is_emulated(dtype, make):
    want = outcome(really(dtype), make)
    return want is None or identical(outcome(ftsafe.default_dtype(dtype), make), want)


EXPRESSIONS = """
    torch.ones(2); torch.zeros(2, dtype=torch.int8); torch.eye(2); torch.empty(2).dtype; torch.rand(9); torch.randn(40)
    torch.empty_strided((2,), (1,)).dtype; torch.linspace(0, 1, 300); torch.logspace(0, 1, 9); torch.linspace(0, 1j, 3)
    torch.hann_window(9); torch.fft.fftfreq(9); torch.normal(0, 1, (5,)); torch.normal(FLOATS); torch.scalar_tensor(1)
    torch.full((2,), 0.1); torch.full((2,), 1); torch.full((2,), fill_value=np.float32(0.1)); torch.full((2,), 1j)
    torch.arange(5); torch.arange(0, 300, 0.7); torch.arange(end=3.0); torch.arange(FLOATS[1]); torch.randint(9, (3,))
    torch.tensor(0.1); torch.tensor([]); torch.as_tensor([1, 0.1]); torch.tensor(np.ones(2, "f4")); torch.asarray([0.1])
    torch.as_tensor(FLOATS); torch.as_tensor([0.1], torch.float32); torch.tensor(range(3)); torch.tensor([1j])
    INTEGERS / 3; 3 / INTEGERS; INTEGERS * 0.1; 0.1 - INTEGERS; 1.01**INTEGERS; INTEGERS**0.5; INTEGERS // 0.7
    INTEGERS / INTEGERS[7]; INTEGERS % 0.7; 1000.5 // INTEGERS; 7.5 % INTEGERS; INTEGERS.float(); INTEGERS * FLOATS[1]
    INTEGERS.to(torch.float32); INTEGERS.type_as(FLOATS); (INTEGERS > 5) * 0.1; INTEGERS.clamp(0.5, 9.5)
    torch.where(INTEGERS > 5, 0.1, 0); torch.where(INTEGERS > 5, INTEGERS, 0.1); INTEGERS.where(INTEGERS > 5, 0.1)
    torch.div(INTEGERS, other=7); INTEGERS.logsumexp(0); torch.ones_like(FLOATS); FLOATS.new_ones(2)
    torch.Tensor([0.1, 2]); torch.Tensor(2, 3).dtype; torch.Tensor().dtype; torch.Tensor(torch.Size([2, 3])).shape
    torch.Tensor(np.ones(2)); torch.FloatTensor([0.1]); torch.get_default_dtype(); nn.Parameter().dtype
    nn.Linear(8, 8).state_dict(); nn.LSTM(4, 4).state_dict(); nn.BatchNorm1d(2).state_dict()
    torch.Tensor(data=[0.1, 2]); torch.Tensor(size=(2, 3)).zero_(); torch.Tensor(range(3)); torch.Tensor(FLOATS)
    torch.Tensor([[1], [2]], device="cpu"); torch.Tensor(2, device="cpu").zero_(); torch.Tensor(other=FLOATS)
    torch.Tensor(torch.ones(3).storage()); torch.Tensor((2, 3)); torch.Tensor(np.int64(2)).zero_(); Tagged([0.1])
    type(Tagged(2)); torch.Tensor(INTEGERS[1], 2).zero_(); INTEGERS.type(torch.Tensor); INTEGERS.type("torch.Tensor")
    INTEGERS.type(); torch.result_type(INTEGERS, 0.5); torch.result_type(1, 1j); torch.result_type(FLOATS, 0.5)
    torch.asarray(bytearray(16)); torch.range(0, 3); torch.tensor(data=[0.1]); INTEGERS * 1j; 256.5 in INTEGERS
    INTEGERS > 256.5; INTEGERS == 256.0; INTEGERS.clone().gt_(256.5); INTEGERS > np.float32(256.5); FLOATS > 0.1
    torch.where(condition=INTEGERS > 5, input=INTEGERS, other=0.1); torch.ops.aten.where(INTEGERS > 5, INTEGERS, 0.1)
    torch.nested.nested_tensor([[0.1], [2, 3]]).unbind(); torch.nested.nested_tensor([[1], [0.2]]).unbind()
    torch.nested.nested_tensor([FLOATS]).unbind(); torch.nested.nested_tensor([[0.1]], layout=torch.jagged).values()
    torch.sparse_coo_tensor([[0]], [0.1]).to_dense(); torch.sparse_coo_tensor(size=(2,)).dtype
    torch.sparse_csr_tensor([0, 1], [0], [0.1]).values(); torch.sparse_bsc_tensor([0, 1], [0], [[[0.1]]]).values()
    torch.sparse_compressed_tensor([0, 1], [0], values=[0.1], layout=torch.sparse_csc).values()
    INTEGERS / INTEGERS[296]; INTEGERS.div(other=INTEGERS[296:297]); torch.isclose(INTEGERS * 7, INTEGERS[292] * 7)
    (INTEGERS * 300).isclose(other=INTEGERS * 300 + 1); torch.allclose(INTEGERS + 4096, INTEGERS + 4097, atol=0)
    torch.gradient(INTEGERS**2); torch.inference_mode()(torch.gradient)(INTEGERS**2)
    torch.signal.windows.hann(9); torch.distributions.Normal(0, 1).sample((3,))
"""


@pytest.mark.parametrize("dtype", DTYPES)
def test_expressions_match_bit_for_bit(dtype):
    names = {**globals(), "FLOATS": torch.tensor([0.1, 2.5]), "np": np, "nn": nn}
    expressions = [part.strip() for line in EXPRESSIONS.strip().splitlines() for part in line.split(";")]
    assert [text for text in expressions if not is_emulated(dtype, lambda text=text: eval(text, names))] == []
    if dtype is torch.float64:  # which every op supports, so no expression passes by failing on stock too
        failing = {text for text in expressions if not outcome(really(dtype), lambda text=text: eval(text, names))}
        assert failing <= {"torch.as_tensor([0.1], torch.float32)"}  # older versions take the dtype only by name


numbers = st.one_of(
    st.booleans(),
    st.integers(-300, 300),
    st.floats(-300, 300),
    st.sampled_from([np.float32(0.1), np.float64(0.1), np.int8(3), torch.tensor(0.1), torch.tensor(0.1).half()]),
)


@given(st.sampled_from(DTYPES), st.lists(st.lists(numbers, min_size=2, max_size=2), max_size=3))
def test_inference_from_any_mix_of_numbers_matches(dtype, data):
    assert is_emulated(dtype, lambda: torch.tensor(data))


def dtype_of_a_new_tensor():
    return torch.ones(1).dtype, torch.Tensor(1).dtype, torch.get_default_dtype()


def test_it_nests_is_handed_off_and_spares_bystanders():
    with ThreadPoolExecutor(1) as pool:
        with ftsafe.default_dtype(" BF16 "):
            assert set(pool.submit(dtype_of_a_new_tensor).result()) == {torch.bfloat16}
            assert set(elsewhere(dtype_of_a_new_tensor)) == {torch.float32}
            with ftsafe.default_dtype("torch.float32"):
                assert set(dtype_of_a_new_tensor()) == {torch.float32}
                torch.set_default_dtype(torch.float64)
                assert set(dtype_of_a_new_tensor()) == {torch.float64}
            assert set(dtype_of_a_new_tensor()) == {torch.bfloat16}
        assert {*pool.submit(dtype_of_a_new_tensor).result(), *dtype_of_a_new_tensor()} == {torch.float32}
    assert not torch.overrides._get_current_function_mode_stack()


def test_it_lives_beside_the_default_device():
    torch.set_default_device("meta")
    try:
        with ftsafe.default_dtype(torch.float16), torch.device("cpu"):
            assert identical(torch.ones(1), torch.tensor([1], dtype=torch.float16, device="cpu"))
        with ftsafe.default_dtype(torch.float16):
            assert torch.ones(1).is_meta
            torch.set_default_device(None)
            assert (torch.ones(1).dtype, torch.ones(1).is_meta) == (torch.float16, False)
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize("dtype", [torch.int32, "float7", None, float])
def test_a_bad_dtype_is_named(dtype):
    with pytest.raises(ValueError, match="must be float16, bfloat16, float32 or float64"), ftsafe.default_dtype(dtype):
        pass
