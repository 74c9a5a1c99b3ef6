"""Sets on the Hub, against an imitation of it. The Hub's address is fixed at import, hence the subprocess."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

pytestmark = pytest.mark.slow

TEXT = b"Words from the Hub.\n"
SCRIPT = """
import json, sys
from evalkit.core.errors import InputError
from evalkit.inputs.sets import read_corpus

def outcome(name):
    try:
        return read_corpus("hf://datasets/" + name)
    except InputError as error:
        return str(error)

print(json.dumps([outcome(name) for name in sys.argv[1:]]))
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = {
            "/datasets/us/set/resolve/main/en/a.txt": (200, ""),
            "/datasets/us/set/resolve/main/b.txt": (404, "EntryNotFound"),
            "/datasets/us/set/resolve/v9/en/a.txt": (404, "RevisionNotFound"),
            "/datasets/us/gated/resolve/main/a.txt": (403, "GatedRepo"),
        }.get(self.path.replace("c" * 40, "main"), (404, "RepoNotFound"))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha1(TEXT).hexdigest())
        self.send_header("Content-Length", str(len(TEXT)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(TEXT)

    def log_message(self, *_):
        pass


def outcomes(expected, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    environment = {**inherited, "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1", **environment}
    command = [sys.executable, "-c", SCRIPT, *expected]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return zip(expected.values(), json.loads(done.stdout), strict=True)


def test_a_set_is_downloaded_once_and_each_failure_names_its_cure(tmp_path):
    online = {
        "us/set/en/a.txt": "Words from the Hub.",
        "us/set/b.txt": "us/set has no file 'b.txt'",
        "us/set@v9/en/a.txt": "no revision 'v9'",
        "us/gated/a.txt": "is gated",
        "us/typo/a.txt": "no data set us/typo",
        "us/set": "like hf://datasets/OWNER/NAME/FILE",
    }
    offline = {"us/set/en/a.txt": "Words from the Hub.", "us/other/a.txt": "cannot be reached"}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        try:
            results = [*outcomes(online, **hub), *outcomes(offline, **hub, HF_HUB_OFFLINE="1")]
        finally:
            server.shutdown()
    for expected, outcome in results:
        assert expected in outcome
