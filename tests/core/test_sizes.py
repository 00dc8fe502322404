import pytest

from ragbag import InvalidRequest
from ragbag.core.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"), [("4096", 4096), ("2GB", 2 * 10**9), (" 64 mib", 64 << 20), ("4.35k", 4350), ("7B", 7)]
)
def test_sizes_are_read_exactly(text, size):
    assert parse_size(text, "--size") == size


@pytest.mark.parametrize("text", ["", "-1", "1,5GB", "GB", "2 gigs", "1e9", "9" * 5000])
def test_other_text_is_refused(text):
    with pytest.raises(InvalidRequest, match="--size"):
        parse_size(text, "--size")


def test_sizes_are_written_in_the_nearest_unit():
    assert [format_size(n) for n in (999, 1000, 999_960, 97e9)] == ["999 B", "1.0 kB", "1.0 MB", "97.0 GB"]
