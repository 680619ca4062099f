import pytest

from trimfleet.agent.config import AgentConfig
from trimfleet.core.errors import BadInputError
from trimfleet.core.text.config import Tls, read_config

CLEAN = 'listen = "unix:a"\nname = "süd"\ncores = "0-1,4"\nmemory = "2GiB"\nstate = "var"\n'


def read(tmp_path, data, **flags):
    (tmp_path / "a.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_config(AgentConfig, tmp_path / "a.toml", flags)


def test_values_and_flags(tmp_path):
    config = read(tmp_path, CLEAN, name="flag", cores=None)
    assert (config.name, config.cores, config.memory) == ("flag", (0, 1, 4), 2**31)
    assert config.state == tmp_path / "var"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("2GiB", " 2 gib"),
        CLEAN.replace('"0-1,4"', "[0, 1, 4]"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("memroy = 1", "unknown key `memroy`. Did you mean `memory`"),
        ("cache = 4096", "a size with a unit.*`cache`"),
        ("devices = 0", "`devices`"),
        ('shared_host = "yes"', "`shared_host`"),
        ('log_level = "loud"', "loud.*`log_level`"),
        ("version = 2", "`version`"),
        ('[tls]\nca = "a"', "missing key `cert`"),
        ('[tls]\ncrt = "a"', "Did you mean `cert`"),
        ("oops", "not valid TOML.*line 6"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, line, said):
    with pytest.raises(BadInputError, match=said):
        read(tmp_path, CLEAN + line + "\n")


def test_other_certificates_on_the_command_line_keep_the_deny_list(tmp_path):
    (path := tmp_path / "a.toml").write_text(
        'listen = "unix:a"\n[tls]\nca = "a"\ncert = "b"\nkey = "c"\ndeny = "denied"'
    )
    tls = read_config(AgentConfig, path, {"tls": Tls.in_folder(tmp_path / "new")}).tls
    assert (tls.key, tls.deny) == (tmp_path / "new/key.pem", tmp_path / "denied")
