import pytest

from karhunen._tables import format_table


def test_columns_fit_their_widest_entry_and_no_line_ends_in_spaces():
    columns = {"n": ["1", "1,000"], "share": ["5%", ""], "name": ["alcohol", "ash"]}
    assert format_table(columns, left_aligned=["name"]) == [
        "    n  share  name",
        "    1     5%  alcohol",
        "1,000         ash",
    ]


def test_a_short_column_is_an_error_and_never_drops_rows():
    with pytest.raises(ValueError, match="shorter"):
        format_table({"a": ["1", "2"], "b": ["1"]})
