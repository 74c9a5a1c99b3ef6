import math
import subprocess
import sys

import psutil
import pytest

from evalkit.core.errors import InputError, StageError
from evalkit.run import Run
from evalkit.runtimes.endpoint.client import Endpoint
from evalkit.runtimes.endpoint.launch import Launched, failover_drill
from evalkit.runtimes.targets import target_of, twin_of
from evalkit.study import Variant
from tests import mock_server
from tests.commands import has_ended, until
from tests.steps import unused_port

pytestmark = pytest.mark.slow

# A server that has a child, ignores SIGTERM, and answers 503 for its first three requests.
STUBBORN = """
import http.server, signal, subprocess, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "60"])
statuses = [503, 503, 503]
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(statuses.pop() if statuses else 200)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


@pytest.fixture
def port():
    return unused_port()


def launching(port, *command, **keys):
    return Variant.model_validate(
        {"endpoint": f"http://127.0.0.1:{port}/v1", "launch": list(command), **keys}
    )


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def all_end(processes):
    return until(lambda: all(map(has_ended, processes)), 20)


def test_it_waits_until_the_model_is_loaded_and_stops_the_whole_family(port, tmp_path, monkeypatch):
    monkeypatch.setattr("evalkit.runtimes.endpoint.launch.GRACE_S", 0.2)
    log = tmp_path / "logs" / "server.log"
    with Launched(launching(port, "python", "-c", STUBBORN, str(port)), log) as launched:
        processes = family(launched.pid)
        assert processes[0].cmdline()[0] == sys.executable
        assert launched.ready_s > 0
    assert len(processes) == 2
    assert all_end(processes)
    assert [line.split()[-2] for line in log.read_text().splitlines()] == ["503", "503", "503", "200"]


def test_the_server_does_not_outlive_a_killed_parent(port, tmp_path):
    parent_code = f"""
import pathlib, time
from evalkit.runtimes.endpoint.launch import Launched
from evalkit.study import Variant
variant = Variant(endpoint="http://127.0.0.1:{port}/v1", launch=["python", "-c", {STUBBORN!r}, "{port}"])
with Launched(variant, pathlib.Path({str(tmp_path / "log")!r})) as launched:
    print(launched.pid, flush=True)
    time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", parent_code], stdout=subprocess.PIPE) as parent:
        processes = family(int(parent.stdout.readline()))
        parent.kill()
    assert len(processes) == 2
    assert all_end(processes)


def test_every_variant_that_the_command_names_becomes_its_file(port, tmp_path):
    variant, run = launching(port, "serve", "--model={big}", "--draft", "{small}"), Run(tmp_path)
    entries = {name: {"build": {"path": f"/{name}.gguf"}} for name in ("small", "big")}
    run.update_manifest(variants=entries | {variant.name: {"usd_per_mtok": []}})
    assert target_of(variant, run).variant.launch == ["serve", "--model=/big.gguf", "--draft", "/small.gguf"]
    assert twin_of(variant, run.info.variants) == "big"


def test_it_refuses_an_address_that_already_answers(mock, tmp_path):
    with pytest.raises(StageError, match="already answers"):
        Launched(launching(mock.port, "python", "-c", "pass"), tmp_path / "log").start()


def test_an_early_exit_shows_the_log_without_the_key(port, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_KEY", "sk-test-0123456789")
    code = "import os; print('key', os.environ['TEST_KEY'], flush=True); raise SystemExit('no such model')"
    with pytest.raises(StageError, match=r"status 1.*\nkey \[API key\]\nno such model"):
        Launched(launching(port, "python", "-c", code, api_key_env="TEST_KEY"), tmp_path / "log").start()
    assert "sk-test" not in (tmp_path / "log").read_text()


def test_a_server_that_never_answers_is_stopped(port, tmp_path):
    variant = launching(port, "sh", "-c", "echo $$ > pid; exec sleep 60", timeout="0.5s")
    with pytest.raises(StageError, match=r"not ready.*'timeout'"):
        Launched(variant, tmp_path / "log", folder=tmp_path).start()
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_a_missing_program_is_an_input_error(port, tmp_path):
    with pytest.raises(InputError, match="no-such-server"):
        Launched(launching(port, str(tmp_path / "no-such-server")), tmp_path / "log").start()


def test_the_drill_counts_lost_requests_and_the_time_to_the_next_answer(port, tmp_path, requests):
    variant = launching(port, "python", mock_server.__file__, "--port", str(port), "ttft_ms=20", "tpot_ms=1")
    with Launched(variant, tmp_path / "log") as launched, Endpoint(variant, "generate") as endpoint:
        first_pid = launched.pid
        load = requests(int(20 * (3 + 3 * launched.ready_s)), every_s=0.05)
        drill = failover_drill(launched, endpoint, load, kill_at_s=0.7, limit_s=60)
        assert launched.pid not in (None, first_pid)
        statuses = [timing.status for timing in drill.trial.timings]
        assert statuses[0] == statuses[-1] == "ok"
        assert drill.requests_lost == statuses.count("failed") > 0
        assert drill.recovery_s >= (drill.requests_lost - 10) * 0.05
        assert drill.recovery_s >= 0.02

        # Arrivals that end while the server is down show no recovery, and so none is claimed.
        short = failover_drill(launched, endpoint, requests(1, 20_000), kill_at_s=0.2, limit_s=60)
        assert short.requests_lost == 1
        assert math.isnan(short.recovery_s)
