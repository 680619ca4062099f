"""Files of records as other systems save them, and as disks damage them."""

import io

import pytest

from trimfleet.scheduler.data.records import from_lines

LINE = '{"version": 7, "id": "süd"}\r\n'
READ = "it has version 7, and this trimfleet reads 1"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_joined_files_are_read_in_any_unicode_encoding(encoding):
    found = from_lines(io.BytesIO(2 * LINE.encode(encoding)))
    assert list(found) == [f"line 1: {READ}", f"line 2: {READ}"]


@pytest.mark.parametrize("damaged", [bytes(9) + b"}\n", LINE.encode("cp1252")])
def test_a_damaged_first_line_costs_only_itself(damaged):
    first, second = from_lines(io.BytesIO(damaged + LINE.encode()))
    assert READ not in first and second == f"line 2: {READ}"
