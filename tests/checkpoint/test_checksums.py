import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ftsafe.checkpoint.checksums import checksum_of, sample_of

pytestmark = pytest.mark.every_stack
ROW = 8192


@given(st.sampled_from([1, ROW, ROW + 3, ROW + 4, ROW + 5, 33 * ROW + 11]), st.data())
def test_any_flipped_bits_change_the_checksum(size, data):
    tensor = torch.zeros(size + 1, dtype=torch.uint8)[1:]  # at an odd address
    before = checksum_of(tensor)
    assert checksum_of(tensor.clone()) == before
    places = st.integers(0, size - 1) | st.integers(max(size - 12, 0), size - 1)
    for place in data.draw(st.sets(places, min_size=1, max_size=4)):
        tensor[place] = 1 << data.draw(st.integers(0, 7))
    assert checksum_of(tensor) != before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_changes_that_cancel_in_a_sum_do_not_in_the_checksum(dtype):
    weight = torch.eye(256, dtype=dtype) + 1
    two_signs = weight.clone()
    two_signs[0, [3, 7]] *= -1
    variants = [weight, -weight, two_signs, weight.flip(0), weight.roll(4, 1), weight.roll(128, 0)]
    assert len(set(map(checksum_of, variants))) == len(variants)
    assert checksum_of(two_signs.T.contiguous().T) == checksum_of(torch.nn.Parameter(two_signs))


def test_a_sample_reaches_every_row_and_column_and_no_neighbour():
    whole = torch.zeros(512, 1024)
    for tensor in (whole[:, :512], whole[:256].view(512, 512), whole[:256].view(512, 512).T):
        before = sample_of(tensor)
        for line in (*tensor[::37], *tensor.T[::37]):
            line.fill_(1)
            assert sample_of(tensor) != before
            line.zero_()
    before = sample_of(whole[:, :512])
    whole[:, 512:] = 1
    assert sample_of(whole[:, :512]) == before
