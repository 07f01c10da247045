import pytest
from hypothesis import given
from hypothesis import strategies as st

from ftsafe._sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("5GB", 5 * 10**9), (" 5 gib ", 5 << 30), ("1.1kB", 1100), (".5M", 500_000), ("1_000", 1000), (2e9, 2 * 10**9)],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text, "size") == size


@pytest.mark.parametrize("value", ["", "GB", "5 iB", "-1", "1,5GB", "5GB!", "0", 0, -3, True, None, float("nan")])
def test_bad_sizes_name_the_argument(value):
    with pytest.raises((TypeError, ValueError), match="the_argument must be"):
        parse_size(value, "the_argument")


@given(st.integers(1, 2**66))
def test_a_formatted_size_reads_back(size):
    assert parse_size(format_size(size), "size") == pytest.approx(size, rel=0.006)
