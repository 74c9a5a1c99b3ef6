"""Running one task in a process of its own.

A native abort then costs one variant, and peak memory is that variant's own. Keep what this module and the
tasks import light: it counts towards both the memory and the start-up time that are reported.
"""

import contextlib
import importlib
import inspect
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Generator
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO, Any

import psutil

from evalkit.core import host
from evalkit.core.errors import InputError, StageError

TIMEOUT_VARIABLE = "EVALKIT_WORKER_TIMEOUT_S"
IDLE_LIMIT_S = 900.0  # silent, and using no CPU
BUSY_LIMIT_FACTOR = 16  # silent, but computing: converting a large model takes hours


def stream(task: str, /, *, threads: int | None = None, **arguments: Any) -> Generator[Any, None, None]:
    """Yield what the function `module:name` yields in a new process, or what it returns.

    The process ends when the iteration does, however it does.
    """
    ours, theirs = Pipe()
    count = str(threads or host.default_threads())
    environment = os.environ | {
        "OMP_NUM_THREADS": count,
        "MKL_NUM_THREADS": count,
        "OPENBLAS_NUM_THREADS": count,
        "OPENBLAS_THREAD_TIMEOUT": "4",  # its idle threads would spin on the cores that the model needs
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    # By default CUDA counts from the fastest card, and NVML would then name and meter another one.
    environment.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    if threads is None:
        # It is not timed. A thread that spins for one that is not running slows a busy machine tenfold.
        environment.setdefault("GOMP_SPINCOUNT", "5000")
    with tempfile.TemporaryFile() as log, ours:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        try:
            ours.send((task, arguments))
            while (message := _receive(ours, process))[0] == "value":
                yield message[1]
            if message[0] == "error":
                raise message[1]
        except (EOFError, ConnectionError):
            raise StageError(_last_words(process.wait(), log)) from None
        finally:
            process.kill()
            process.communicate()


def call(task: str, /, **arguments: Any) -> Any:
    """The result of a task that returns one."""
    (result,) = stream(task, **arguments)
    return result


def _receive(connection: Connection, process: subprocess.Popen[bytes]) -> tuple[str, Any]:
    limit_s = float(os.environ.get(TIMEOUT_VARIABLE, IDLE_LIMIT_S))
    heard = worked = time.monotonic()
    cpu_s = 0.0
    while not connection.poll(min(limit_s / 4, 5)):
        now = time.monotonic()
        with contextlib.suppress(psutil.Error):
            if (used_s := sum(psutil.Process(process.pid).cpu_times()[:2])) > cpu_s:
                cpu_s, worked = used_s, now
        if now - worked > limit_s or now - heard > BUSY_LIMIT_FACTOR * limit_s:
            raise StageError(
                f"The worker hung, and was stopped after {now - heard:.0f} s without a result. "
                f"If the work is only slow, raise {TIMEOUT_VARIABLE}."
            )
    return connection.recv()


def _last_words(status: int, log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 20_000))
    lines = [line.strip() for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    telling = [line for line in lines if any(word in line.lower() for word in ("error", "assert", "failed"))]
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
    return f"The worker {how}.{_likely_cause(status)} {' '.join((telling or lines)[-2:])[:500]}".strip()


def _likely_cause(status: int) -> str:
    if status == -signal.SIGKILL:
        return " The system does that when memory runs out."
    if status == -signal.SIGILL:
        from importlib.metadata import version

        return (
            " llama-cpp-python was probably compiled for another CPU. Compile it here: pip install "
            f"--force-reinstall --no-cache-dir --no-deps llama-cpp-python=={version('llama-cpp-python')}"
        )
    return ""


def _end_with_parent() -> None:
    os.read(0, 1)  # the parent never writes; its end closes when it dies
    os._exit(1)


def _work(connection: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        task, arguments = connection.recv()
        module, _, name = task.partition(":")
        result = getattr(importlib.import_module(module), name)(**arguments)
        for value in result if inspect.isgenerator(result) else [result]:
            connection.send(("value", value))
        connection.send(("done", None))
    except (InputError, StageError) as error:
        connection.send(("error", error))
    except Exception as error:
        failure = StageError(f"{type(error).__name__}: {str(error)[:500]}")
        failure.add_note(traceback.format_exc())
        connection.send(("error", failure))


if __name__ == "__main__":
    _work(Connection(int(sys.argv[1])))
