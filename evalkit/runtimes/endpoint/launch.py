"""The server that a variant's `launch:` command starts, and what it costs when that crashes."""

import http.client
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, NamedTuple, Self
from urllib.parse import urlsplit

import psutil

from evalkit.core.errors import InputError, StageError
from evalkit.runtimes.endpoint.client import Endpoint
from evalkit.runtimes.endpoint.keys import read_key, redact
from evalkit.runtimes.protocols import Request, Trial
from evalkit.study import Variant

GRACE_S = 5.0
POLL_S = 0.02

# Reads the server's process group, then waits for its input to close, which happens however we die.
_GUARD = 'read group || exit; read _; kill -s TERM -- "-$group"; sleep 2; kill -s KILL -- "-$group"'


class _Running(NamedTuple):
    server: subprocess.Popen[str]
    guard: subprocess.Popen[bytes]
    logger: threading.Thread


class Launched:
    """A context manager. The command runs in `folder`, and has the variant's `timeout` to become ready."""

    def __init__(self, variant: Variant, log_file: Path, folder: Path | None = None) -> None:
        if not variant.launch:
            raise InputError(f"Variant '{variant.name}' has no 'launch' command to start its server with.")
        self.variant = variant
        self.log_file = log_file
        self.ready_s = float("nan")  # of the latest start
        program, *arguments = variant.launch
        self._command = [sys.executable if program == "python" else program, *arguments]
        self._folder = folder
        self._key = read_key(variant)
        self._address = urlsplit(str(variant.endpoint))
        self._running: _Running | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop(GRACE_S)

    @property
    def pid(self) -> int | None:
        return self._running.server.pid if self._running else None

    def start(self) -> None:
        if self._answers():
            raise StageError(
                f"Variant '{self.variant.name}': something already answers at {self._address.netloc}, and "
                "would be measured in place of the launched server. Stop it, or use another port."
            )
        self._stop(0.0)
        started = time.perf_counter()
        self._running = self._spawn()
        try:
            self._wait_until_ready(self._running.server, started + self.variant.timeout_s)
        except BaseException:
            self._stop(0.0)
            raise
        self.ready_s = time.perf_counter() - started

    def kill(self) -> None:
        """End the server and its children without warning, as a crash would."""
        self._stop(0.0)

    def _spawn(self) -> _Running:
        self.log_file.parent.mkdir(parents=True, exist_ok=True)
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            bufsize=0,
            start_new_session=True,
        )
        try:
            server = subprocess.Popen(
                self._command,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            guard.communicate()
            raise InputError(
                f"Variant '{self.variant.name}': 'launch' cannot run '{self._command[0]}' "
                f"({error.strerror}). Give the program's full path."
            ) from None
        assert guard.stdin and server.stdout
        guard.stdin.write(b"%d\n" % server.pid)
        logger = threading.Thread(target=self._log, args=(server.stdout,), daemon=True)
        logger.start()
        return _Running(server, guard, logger)

    def _log(self, output: IO[str]) -> None:
        with output, self.log_file.open("a", encoding="utf-8", buffering=1) as log:
            for line in output:
                log.write(redact(line, self._key))

    def _wait_until_ready(self, server: subprocess.Popen[str], deadline: float) -> None:
        while not self._is_ready(deadline):
            if server.poll() is not None:
                problem = f"exited with status {server.returncode} before it was ready"
            elif time.perf_counter() > deadline:
                problem = (
                    f"was not ready at {self.variant.endpoint} in {self.variant.timeout_s:g} s ('timeout')"
                )
            else:
                time.sleep(POLL_S)
                continue
            self._stop(0.0)
            tail = "\n".join(self.log_file.read_text(encoding="utf-8").splitlines()[-15:])[-2000:]
            raise StageError(f"Variant '{self.variant.name}': the server {problem}. Its log ends:\n{tail}")

    def _answers(self) -> bool:
        port = self._address.port or (443 if self._address.scheme == "https" else 80)
        try:
            socket.create_connection((self._address.hostname, port), timeout=2).close()
        except OSError:
            return False
        return True

    def _is_ready(self, deadline: float) -> bool:
        """llama-server answers 503 while it loads. A server that asks for its key is up."""
        kind = http.client.HTTPSConnection if self._address.scheme == "https" else http.client.HTTPConnection
        timeout_s = max(deadline - time.perf_counter(), POLL_S)
        try:
            with closing(kind(self._address.netloc, timeout=timeout_s)) as connection:
                connection.request("GET", f"{self._address.path}/models")
                return connection.getresponse().status < 500
        except (OSError, http.client.HTTPException):
            return False

    def _stop(self, grace_s: float) -> None:
        if self._running is None:
            return
        (server, guard, logger), self._running = self._running, None
        children: list[psutil.Process] = []  # some may have left the process group
        if server.poll() is None:
            with suppress(psutil.Error):
                children = psutil.Process(server.pid).children(recursive=True)
        if grace_s:
            with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(server.pid, signal.SIGTERM)
                server.wait(grace_s)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(server.pid, signal.SIGKILL)
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        guard.kill()
        guard.communicate()
        server.wait()
        logger.join(GRACE_S)  # it ends when every process that shares the output has


class Failover(NamedTuple):
    requests_lost: int
    recovery_s: float  # from the kill to the first whole answer; NaN if the arrivals ended before one
    killed_at_s: float  # from the trial's start
    trial: Trial


def failover_drill(
    launched: Launched, endpoint: Endpoint, requests: Sequence[Request], *, kill_at_s: float, limit_s: float
) -> Failover:
    """The requests arrive on their schedule, which should outlast `kill_at_s` by well over `ready_s`.

    It takes `limit_s` at most, or the variant's timeout after the kill if the server does not come back.
    """
    endpoint.probe()
    ended = threading.Event()
    start = time.perf_counter()

    def crash() -> tuple[float, float]:
        if ended.wait(kill_at_s):
            raise StageError(f"The load ended before the server was to be killed, at {kill_at_s:g} s.")
        killed_at_s = time.perf_counter() - start
        launched.kill()
        dead_at_s = time.perf_counter() - start  # until now, the old process could still answer
        launched.start()
        return killed_at_s, dead_at_s

    with ThreadPoolExecutor(1) as pool:
        crashed = pool.submit(crash)
        try:
            trial = endpoint.serve(requests, concurrency=None, send_s=limit_s, limit_s=limit_s)
        finally:
            ended.set()
        killed_at_s, dead_at_s = crashed.result()

    answered_s = [
        timing.arrival_s + timing.latency_ms / 1000
        for timing in trial.timings
        if timing.status == "ok" and timing.arrival_s > dead_at_s
    ]
    recovered_s = min(answered_s, default=math.inf)
    lost = sum(
        timing.status in ("failed", "unfinished") and timing.arrival_s < recovered_s
        for timing in trial.timings
    )
    return Failover(lost, recovered_s - killed_at_s if answered_s else math.nan, killed_at_s, trial)
