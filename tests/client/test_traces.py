import warnings

import numpy as np
import pytest

from trimfleet.client.traces.reading import read_trace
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


def read(tmp_path, text, *args):
    """Lines are parted by " / " here."""
    (tmp_path / "t.csv").write_text(text.replace(" / ", "\n"))
    with warnings.catch_warnings(action="error"):
        return read_trace(tmp_path / "t.csv", *args)


def assert_right(trace):
    assert trace.rate == pytest.approx(1)
    assert np.frombuffer(trace.gaps, "<f8").tolist() == pytest.approx([0.5, 1.5])


@pytest.mark.parametrize(
    "text",
    [
        # Columns.
        ",timestamp / 0,10 / 1,10.5 / 2,12",
        ",0 / 3,10 / 7,10.5 / 8,12",
        "n,t / 1.0,10 / 2.0,10.5 / 3.0,12",
        "#,t / 1,10 / 2,10.5 / 3,12",
        "request_id,Ankunft / 1001,10 / 1005,10.5 / 1009,12",
        "status,response_time,startTime / 200,3,10 / 404,4,10.5 / 200,5,12",
        "/a|10 / /b|10.5 / /c|12",
        "0,2026-03-01 12:00:10 / 1,2026-03-01 12:00:10.5 / 2,2026-03-01 12:00:12",
        "Ankunft,response_time / 10,1 / 10.5,2 / 12,3",
        "date,time / 2026-02-28,23:59:59 / 2026-02-28,23:59:59.5 / 2026-03-01,00:00:01",
        # Units.
        "timeStamp,elapsed / 1772366410000,3 / 1772366410500,3 / 1772366412000,3",
        "1772366410000000 / 1772366410500000 / 1772366412000000",
        "ns / 0 / 500000000 / 2000000000",
        "Time (ms) / 0 / 500 / 2000",
        "sent,bytes / (ms),- / 0,7 / 500,8 / 2000,9",
        "# arrival_us / 0 / 5e5 / 2e6",
        "Calls of one hour / 10 / 10.5 / 12",
        # Commas.
        "10,010 / 10,510 / 12,010",
        "time / 10 / 10,5 / 12",
        "2026-03-01 12:00:10,010 INFO a / 2026-03-01 12:00:10,510 b / 2026-03-01 12:00:12,010 c",
        "t;n / 999,5;1 / 1.000,0;1 / 1.001,5;1",
        '999.5 / "1,000" / "1,001.5"',
        "t,agent / 10,a (X11; 5) / 10.5,b;6 / 12,c;7",
        # Titles, totals and quotes.
        "Arrivals, 2026 / Exported by,Ann /  / path;time / /a;10 / /b;10,5 / /c;12",
        't,note / 10,"two / lines" / 10.5,b / 12,c',
        '10,"stray / 10.5,b / 12,c',
        # Dates and times.
        "3/1/2026 11:59:59 AM / 3/1/2026 11:59:59.5 AM / 3/1/2026 12:00:01 PM",
        "28/02/26 23:59:59 / 28/02/26 23:59:59.5 / 01/03/26 00:00:01",
        "t;n / 01.03.2026 23:59:59;1 / 01.03.2026 23:59:59,5;1 / 02.03.2026 00:00:01;1",
        "[01/Mar/2026:12:00:10 +0000] / 1 Mar 2026 13:00:10.5 +01:00 / 2026-03-01T12:00:12Z",
        "2026/03/01 12:00:10 UTC / 2026/03/01 12:00:10.5 UTC / 2026/03/01 12:00:12 UTC",
        "9:59:59 / 9:59:59.5 / 10:00:01",
    ],
)
def test_the_column_and_the_unit_are_found(tmp_path, text):
    assert_right(read(tmp_path, text))


@pytest.mark.parametrize(
    "text",
    [
        "time,bytes / 0,5 / 1,6 / 2,9",
        "0,0.7 / 1,0.2 / 2,0.9",
        "10,200 / 11,200 / 12,200",
        "10,200 / 10,404 / 10,200 / 13,200",
    ],
)
def test_whole_seconds_in_the_first_column_stay_the_moments(tmp_path, text):
    assert read(tmp_path, text).rate == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0,0.1 / 1,0.3 / 2,0.4", "columns 1, 2. Name one with --trace-column"),
        (",start,end_time / 0,1,2 / 1,2,3", r"2 \('start'\), 3 \('end_time'\)"),
        (",time / 0,noon / 1,one", "line 2: 'noon'"),
        ("10,1 / 10,5 / 12,7", "line 1: '10,1' may have a decimal comma"),
        ("998 / 999 / 1.002", "line 3.*thousands"),
        ("01/02/2026 10:00 / 02/02/2026 10:00", "line 2.*day or its month"),
        ("23:59:59 / 00:00:01", "line 2.*another day"),
        ("46082.5 / 46082.5001", "spreadsheet's days"),
        ("20260301120000 / 20260301120001", "too large for seconds"),
        ("0 / 1772366410 / 1772366411", "line 1.*decades"),
        ("1.77237E+12 / 1.77237E+12 / 1.77238E+12", "rounded"),
        ("t,bytes / about 1,5 / 2,6 / 3,7", "line 2: 'about 1'"),
        ("t,path / ,a / 2,b / 3,c", "line 2: ''"),
        ("time,path", "from 2"),
        ("Date / 46082.5 / 46084", "spreadsheet's days"),
        ("time / #N/A / 1 / 2", "line 2: '#N/A'"),
        ("time,path / 1,a / ,b / 2,c", "line 3: ''"),
    ],
)
def test_what_has_two_readings_is_refused(tmp_path, text, cause):
    with pytest.raises(BadInputError, match=cause):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        ("10,7 / 11,5 / 12,6", "read as two columns"),
        ("x,time / 10,5 / 10.5,6 / 12,7", "column 1 .* is read, and not 2"),
        ("call,sent / 101,0.1 / 101,0.5 / 103,0.9", "column 1 .* is read, and not 2"),
        ("call,sent / 1,0.9 / 2,0.25 / 3,1.9", "looks like an index"),
        ("46082.5 / 46083.25 / 46084.5", "spreadsheet's days"),
        ("Arrivals in ms /  / time / 0 / 1 / 2", "a title says ms"),
        ("# when the calls came (microseconds) / 0 / 1 / 2", "a title says us"),
        (",t / 0,10 / 1,10.5 / 2,12 / Total,32.5", "line 5 is left out"),
    ],
)
def test_a_doubtful_reading_comes_with_a_warning(tmp_path, text, doubt):
    (tmp_path / "t.csv").write_text(text.replace(" / ", "\n"))
    with pytest.warns(UserWarning, match=doubt):
        assert read_trace(tmp_path / "t.csv").rate == 1


def test_the_column_and_the_unit_can_be_named(tmp_path):
    text = "time,Sent / 1,0 / 2,500 / 3,2000"
    for column in ("Sent", "sent", "2", 2):
        assert_right(read(tmp_path, text, column, "Milliseconds"))
    assert read(tmp_path, "46082.5 / 46082.625", None, "d").rate == pytest.approx(8 / 86_400)
    assert read(tmp_path, "10,1 / 10,5 / 12,7", 1).rate == 1
    with pytest.raises(BadInputError, match=r"no column is called 0.*1 \('time'\), 2 \('Sent'\)"):
        read(tmp_path, text, 0)
    with pytest.raises(BadInputError, match="'m' is not a unit"):
        read(tmp_path, text, None, "m")
