import pytest

from raysft.console import progress, size_text


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 bytes"), (1, "1 byte"), (999, "999 bytes"), (7340, "7.3 kB"), (538e6, "538.0 MB"), (2.5e15, "2,500.0 TB")],
)
def test_a_size_is_given_in_a_unit_that_fits(size, text):
    assert size_text(size) == text


def test_progress_through_a_small_file_is_not_given_in_megabytes(capsys):
    with progress("Preparing", 7340):
        pass
    assert capsys.readouterr().err == "Preparing: 7.3 kB\n"
