import pytest

from trimfleet.core.errors import BadInputError, brief
from trimfleet.core.text.user_text import listed, printable, read_text


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_file_in_any_unicode_encoding_is_the_same_text(tmp_path, encoding, mark):
    (tmp_path / "a").write_bytes(f"{mark}a = 'süd'\r\nb\rc\n".encode(encoding))
    assert read_text(tmp_path / "a") == "a = 'süd'\nb\nc\n"


def test_other_bytes_are_refused_unless_they_may_be_replaced(tmp_path):
    (tmp_path / "a").write_bytes("süd".encode("cp1252"))
    with pytest.raises(BadInputError, match="Save it as UTF-8"):
        read_text(tmp_path / "a")
    assert read_text(tmp_path / "a", "replace") == "s\ufffdd"


def test_controls_are_escaped_and_every_script_is_kept():
    assert printable("a\x1b[2J\r\n\x7f\x9b\u202e\u2028\udcff") == (
        r"a\x1b[2J\r\n\x7f\x9b\u202e\u2028\udcff"
    )
    names = "süd 模型\u3000二 می\u200cخواهم 👩\u200d🔬"
    assert printable(names) == names


def test_what_is_cut_off_says_so():
    assert [listed("abc", most) for most in (3, 2)] == ["a, b, c", "a, b and 1 more"]
    assert brief(Exception("x" * 601)) == "x" * 597 + "..."
