"""`trimfleet serve` as a daemon: its start, swaps, TLS and draining."""

import os
import shutil
import signal
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import pytest

from support import programs
from support.native import X, wide_model
from support.processes import TRIMFLEET, Command, eventually
from support.served import as_binary, as_message, started
from trimfleet.cli.main import main
from trimfleet.client.delivery.destination import staging
from trimfleet.core.errors import BadInputError
from trimfleet.core.text.config import Tls, read_config
from trimfleet.runtime import load
from trimfleet.server.daemon.config import ModelConfig, ServerConfig
from trimfleet.server.protocol.wire import inference_pb2 as wire
from trimfleet.server.protocol.wire.inference_pb2_grpc import GRPCInferenceServiceStub
from trimfleet.transport import authority, channels
from trimfleet.transport.credentials import Credentials
from trimfleet.transport.identity import Identity, Role

FEED = {"x": X}


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ([], "no model to serve"),
        (["a/m", "b/m/"], "both be named 'm'"),
        (["/"], "cannot be named"),
        (["m", "--slo", "n=1ms"], "the models are: 'm'"),
        (["m", "--slo", "1ms", "--slo", "2ms"], "twice for all models"),
        (["m", "--listen", "off", "--http", "off"], "both off"),
        (["m", "--listen", "unix:a", "--http", "unix:a"], "Give each its own"),
        (["m", "--http", "8000"], "HOST:PORT"),
        (["m", "--cores", "9999"], "may not use core 9999"),
    ],
)
def test_bad_flags(args, said, capsys):
    assert main(["serve", *args]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize("key", ["listen", "http"])
def test_an_address_beyond_this_host_needs_tls_or_the_opt_out(key):
    settings = {key: "0.0.0.0:8002", "model": (ModelConfig(Path("m")),)}
    with pytest.raises(BadInputError, match="without TLS"):
        ServerConfig(**settings).validate()
    ServerConfig(**settings, insecure=True).validate()


def test_the_most_particular_target_holds(tmp_path):
    (path := tmp_path / "server.toml").write_text(
        'slo = "1s"\n'
        'model = [{folder = "a"}, {folder = "b", slo = "2s"},'
        '{folder = "b", name = "c", slo = "2s"}]'
    )
    models = read_config(ServerConfig, path, {}).models({"c": 3})
    assert [(each.name, each.slo) for each in models] == [("a", 1), ("b", 2), ("c", 3)]
    assert models[2].folder == tmp_path / "b"


@pytest.mark.sweep
@pytest.mark.parametrize("problem", ["listen", "http", "folder", "weights"])
def test_a_start_that_fails_says_why(fixed, tmp_path, problem):
    folder = shutil.copytree(fixed, tmp_path / "m")
    addresses = {key: f"unix:{tmp_path}/{key}" for key in ("listen", "http")}
    with socket.create_server(("127.0.0.1", 0)) as busy:
        if problem in addresses:
            said = addresses[problem] = f"127.0.0.1:{busy.getsockname()[1]}"
        elif problem == "folder":
            folder, said = tmp_path / "absent", "is not a tuned model"
        else:
            (folder / "weights.npz").write_bytes(b"?")
            said = f"{folder}/weights.npz is missing or damaged"
        command = Command("serve", folder, *(f"--{k}={v}" for k, v in addresses.items())).finish()
    assert command.status == 2 and said in command.stderr
    assert not [path for path in tmp_path.iterdir() if path.is_socket()]


def test_sigterm_finishes_what_was_accepted(fixed, tmp_path):
    with started(tmp_path, fixed) as server, server.stub() as stub:
        with server.half_sent("out", FEED) as finish:
            server.process.terminate()
            eventually(lambda: server.ask("/v2/health/ready").status == 400)
            assert not stub.ServerReady(wire.ServerReadyRequest()).ready
            assert server.ask("/v2/health/live").status == 200
            assert server.infer("out", *as_binary(FEED)).status == 503
            refused = stub.ModelInfer.future(as_message("out", FEED))
            assert refused.code() == grpc.StatusCode.UNAVAILABLE
            assert finish().binary == load(fixed).run(FEED)[0].tobytes()
        assert server.process.wait(60) == 0


@pytest.mark.sweep
def test_a_second_signal_hurries(fixed, tmp_path):
    (config := tmp_path / "c.toml").write_text('drain_time = "1h"')
    with started(tmp_path, fixed, "--config", config) as server, server.half_sent("out", FEED):
        server.process.terminate()
        eventually(lambda: "event=draining" in server.log.read_text())
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0


@pytest.mark.sweep
def test_a_fan_out_from_a_config_on_one_core_and_a_socket(fixed, tmp_path):
    shutil.copytree(fixed, tmp_path / "all/one")
    core, address = max(os.sched_getaffinity(0)), f"unix:{tmp_path}/s"
    (config := tmp_path / "c.toml").write_text(
        f'listen = "{address}"\nhttp = "off"\ncores = "{core}"\n[[model]]\nfolder = "all"'
    )
    with programs.serving(
        log := tmp_path / "log", TRIMFLEET, "serve", "--config", config
    ) as server:
        threads = map(int, os.listdir(f"/proc/{server.pid}/task"))
        assert set().union(*map(os.sched_getaffinity, threads)) == {core}
        with channels.channel(address) as channel:
            assert GRPCInferenceServiceStub(channel).ModelInfer(as_message("all", FEED)).outputs
        (tmp_path / "all/one/manifest.json").touch()
        eventually(lambda: log.read_text().count("event=loaded") == 2)


@pytest.mark.sweep
def test_folders_are_swapped_with_no_failed_request(fixed, tmp_path):
    doubled = wide_model(tmp_path / "doubled", scale=2)
    old, new = (load(folder).run(FEED)[0].ravel() for folder in (fixed, doubled))
    folder, link, done = shutil.copytree(fixed, tmp_path / "v1"), tmp_path / "m", threading.Event()
    link.symlink_to(folder)

    def keep_asking():
        while not done.wait(0.005):
            got = server.answer("m", FEED)
            assert np.array_equal(got, old) or np.array_equal(got, new)

    def settles(swaps, failures, want):
        def counts():
            return [server.metric(f"{n}_total", model="m") for n in ("swaps", "failed_swaps")]

        eventually(lambda: counts() == [swaps, failures], 30)
        assert np.array_equal(server.answer("m", FEED), want)

    with started(tmp_path, link) as server, ThreadPoolExecutor(1) as other:
        asking = other.submit(keep_asking)
        try:
            with staging(folder) as stage:
                shutil.copytree(doubled, stage, dirs_exist_ok=True)
            settles(1, 0, new)
            os.truncate(folder / "weights.npz", 0)  # As `cp` begins.
            settles(1, 1, new)
            shutil.copyfile(doubled / "weights.npz", tmp_path / "mended")
            (tmp_path / "mended").replace(folder / "weights.npz")
            settles(2, 1, new)
            folder.rename(tmp_path / "gone")
            settles(2, 2, new)
            (tmp_path / "next").symlink_to(fixed)
            (tmp_path / "next").replace(link)
            settles(3, 2, old)
            server.process.send_signal(signal.SIGHUP)
            settles(4, 2, old)
        finally:
            done.set()
        asking.result()
        assert server.log.read_text().count("keeping the previous model") == 2


@pytest.mark.sweep
def test_both_ports_follow_the_fleet_s_tls_rules(fixed, tmp_path):
    def issue(role, name, ca="ca", days=30):
        hosts = ["127.0.0.1"] if role in ("server", "agent") else []
        authority.issue(tmp_path / ca, Identity(Role(role), name), hosts, days, tmp_path / name)

    def https(name):
        context = ssl.create_default_context(cafile=tmp_path / "ca/ca.pem")
        if name:
            context.load_cert_chain(tmp_path / name / "cert.pem", tmp_path / name / "key.pem")
        return replace(server, tls=context)

    def outcomes(name):
        tls = Tls(tmp_path / "ca/ca.pem", tmp_path / name / "cert.pem", tmp_path / name / "key.pem")
        with server.stub(Credentials(tls) if name else None) as stub:
            code = stub.ModelInfer.future(as_message("out", FEED), timeout=60).code().name
            assert stub.ServerMetadata.future(wire.ServerMetadataRequest()).code().name == code
        try:
            return code, https(name).infer("out", *as_binary(FEED)).status
        except OSError:
            return code, None

    def served_certificate():
        with https("ann").connection() as connection:
            connection.connect()
            return connection.sock.getpeercert()["serialNumber"]

    for ca in ("ca", "other"):
        authority.create(tmp_path / ca, 30)
    issue("server", "own"), issue("user", "ann"), issue("agent", "node")
    issue("user", "stranger", "other")
    (deny := tmp_path / "deny.txt").touch()
    (config := tmp_path / "c.toml").write_text(
        '[tls]\nca = "own/ca.pem"\ncert = "own/cert.pem"\nkey = "own/key.pem"\ndeny = "deny.txt"'
    )
    with started(tmp_path, fixed, "--config", config) as server:
        assert outcomes("ann") == ("OK", 200)
        assert outcomes("node") == ("PERMISSION_DENIED", 403)
        for target in ("/metrics", "http://localhost/metrics"):
            assert https("node").ask(target).status == 403
        assert outcomes("") == outcomes("stranger") == ("UNAVAILABLE", None)
        first = served_certificate()
        issue("server", "own")
        eventually(lambda: served_certificate() != first)
        assert outcomes("") == outcomes("stranger") == ("UNAVAILABLE", None)
        with (tmp_path / "own/ca.pem").open("a") as trusted:
            trusted.write((tmp_path / "other/ca.pem").read_text())
        eventually(lambda: https("ann").ask("/v2") and outcomes("stranger") == ("OK", 200))
        deny.write_text("user/ann\n")
        eventually(lambda: https("ann").ask("/v2").status == 403)
        assert outcomes("ann") == ("PERMISSION_DENIED", 403)
    wrong = Command("serve", fixed, "--tls", tmp_path / "node", "--http", "off").finish()
    assert wrong.status == 2 and "not for the role server" in wrong.stderr
