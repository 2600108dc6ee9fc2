import pytest

from kvcluster.config.sizes import format_size, parse_size
from kvcluster.errors import ConfigError


@pytest.mark.parametrize(
    ("written", "num_bytes"),
    [
        (4096, 4096),
        ("4096", 4096),
        ("8GB", 8 * 10**9),
        ("8G", 8 * 10**9),
        ("8 GiB", 8 << 30),
        ("8Gi", 8 << 30),
        ("1.5gib", 3 << 29),
    ],
)
def test_sizes_as_people_write_them(written, num_bytes):
    assert parse_size(written) == num_bytes


@pytest.mark.parametrize("written", ["1,5GB", "1 000 MB", "8 gigs", "50%", "-1GB", "", 0.5, True])
def test_anything_else_is_refused(written):
    with pytest.raises(ConfigError, match="is not a size"):
        parse_size(written)


@pytest.mark.parametrize("text", ["512 B", "1.5 KiB", "512 MiB", "8 GiB", "2 TiB"])
def test_a_printed_size_reads_back(text):
    assert format_size(parse_size(text)) == text
