import numpy as np
import pytest

from trimfleet.client.traces import read_trace
from trimfleet.core.errors import BadInputError


@pytest.mark.parametrize(
    "data",
    [
        b"10\n10.5\n12\n",
        b"\xef\xbb\xbftime,path\r\n12,/a\r\n\r\n10,/b\r\n10.5,/c\r\n,\r\n",
        b"# exported\nZeit;Pfad\n10;a,b\n10,5;b\n12;c",
        b'"t"\n"10"\n"10,5"\n"12"\n',
        "t\tx\n10\ta\n1.05e1\tb\n12\tc\n".encode("utf-16"),
        b"2026-03-01T12:00:10Z\n2026-03-01 13:00:10.500+01:00\n2026-03-01T12:00:12\n",
    ],
)
def test_a_trace_is_read_as_people_save_it(tmp_path, data):
    (tmp_path / "t.csv").write_bytes(data)
    trace = read_trace(tmp_path / "t.csv")
    assert trace.rate == 1 and np.frombuffer(trace.gaps, "<f8").tolist() == [0.5, 1.5]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "from 2"),
        ("1\n1\n", "one moment"),
        ("1\nnan\n3", "line 2: 'nan'"),
        ("1\n#VALUE!\n3", "line 2: '#VALUE!'"),
        ("01/02/2026\n1\n2", "line 1"),
        ("10\n10,5\n12", "line 2.*decimal"),
    ],
)
def test_a_wrong_trace_is_named(tmp_path, text, cause):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(BadInputError, match=cause):
        read_trace(tmp_path / "t.csv")
