"""Executing one notebook with papermill, on this very interpreter, whatever kernels are registered."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, Self

import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync

from evalkit.core.errors import InputError, StageError

_TICK_S = 0.25
_START_S, _RESET_S = 300, 10
_LAUNCH = "from ipykernel import kernelapp; kernelapp.launch_new_instance()"
_FEWER_COLLECTIONS = "import gc; gc.set_threshold(50_000)"  # imports and charts leave little garbage


class _Manager(AsyncKernelManager):
    program = _LAUNCH
    last_client: Any = None  # papermill opens one for each notebook, and leaves it open

    @property
    def kernel_spec(self) -> KernelSpec:
        command = [sys.executable, "-P", "-c", self.program, "-f", "{connection_file}"]
        # It may be a received folder; older IPython ignores -P.
        command += ["--IPKernelApp.ignore_cwd=True", "--HistoryManager.hist_file=:memory:"]
        return KernelSpec(argv=command, language="python", display_name="Python 3")

    def client(self, **options: Any) -> Any:
        self.close_client()
        self.last_client = super().client(**options)
        return self.last_client

    def close_client(self) -> None:
        if self.last_client:
            self.last_client.stop_channels()
        self.last_client = None


class Kernel:
    """It starts with its first notebook. The next finds that one's imports, and none of its variables.

    It is killed when the block ends, and its workers end with it.
    """

    def __init__(self, program: str = f"{_FEWER_COLLECTIONS}; {_LAUNCH}") -> None:
        self._program = program
        self._files = contextlib.ExitStack()
        # So that Ctrl-C stays with the caller, and so that it works inside another notebook.
        self._thread = ThreadPoolExecutor(1)
        self._manager: _Manager | None = None
        self._process: psutil.Process | None = None
        self._stopping = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._files, self._thread:
            self._kill()
            self._thread.submit(self._shut_down, now=True)

    def _kill(self) -> None:
        self._stopping = True
        if self._process:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process.kill()

    def _shut_down(self, *, now: bool) -> None:
        if manager := self._manager:
            try:
                if manager.has_kernel:
                    run_sync(manager.shutdown_kernel)(now=now)
            finally:
                manager.close_client()

    def _ready(self, environment: dict[str, str], log_file: Path) -> _Manager:
        if manager := self._manager:
            with contextlib.suppress(TimeoutError):  # papermill then finds out whether it is alive
                execute = run_sync(manager.last_client.execute_interactive)
                execute("get_ipython().reset()", silent=True, timeout=_RESET_S, output_hook=lambda _: None)
            return manager
        log = self._files.enter_context(log_file.open("ab"))
        scratch = self._files.enter_context(tempfile.TemporaryDirectory())
        manager = self._manager = _Manager(transport="ipc", ip=f"{scratch}/k")  # no port for others to find
        manager.program = self._program
        own = {**os.environ, **environment, "IPYTHONDIR": scratch}
        run_sync(manager.start_kernel)(env=own, stdout=log, stderr=log)
        self._process = psutil.Process(manager.provisioner.pid)  # type: ignore[union-attr]
        if self._stopping:
            self._kill()
        return manager

    def start(
        self,
        notebook: Path,
        executed: Path,
        parameters: dict[str, Any],
        environment: dict[str, str],
        log_file: Path,
    ) -> Future[None]:
        """The first notebook's `environment` and `log_file` are also the later ones'."""

        def work() -> None:
            manager = self._ready(environment, log_file)
            import papermill  # while the kernel starts

            papermill.execute_notebook(
                str(notebook).replace("{", "{{").replace("}", "}}"),
                str(executed).replace("{", "{{").replace("}", "}}"),
                parameters,
                kernel_name="python3",
                language="python",
                progress_bar=False,
                km=manager,
                start_timeout=_START_S,
            )

        return self._thread.submit(work)

    def finish(self) -> Future[None]:
        """Let it end by itself, so that what a notebook left open is closed."""
        return self._thread.submit(self._shut_down, now=False)


def execute(
    notebook: Path,
    executed: Path,
    parameters: dict[str, Any],
    environment: dict[str, str],
    log_file: Path,
    tick: Callable[[], None],
    shared: Kernel | None = None,
) -> None:
    """`tick` is called while it runs. Without a `shared` kernel it gets its own, which ends when this does."""
    for name in ("papermill", "papermill.translators"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for file in (executed, log_file):
        file.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.nullcontext(shared) if shared else Kernel(_LAUNCH) as kernel:
        running = kernel.start(notebook, executed, parameters, environment, log_file)
        last = running if shared else kernel.finish()
        while not wait([last], _TICK_S).done:
            tick()
        tick()
    if error := running.exception():
        raise _in_own_words(error, executed)


def _in_own_words(error: BaseException, executed: Path) -> BaseException:
    from nbclient.exceptions import DeadKernelError
    from papermill import PapermillExecutionError

    if isinstance(error, PapermillExecutionError):
        if error.ename == InputError.__name__:
            return InputError(error.evalue)
        cause = error.evalue if error.ename == StageError.__name__ else f"{error.ename}: {error.evalue}"
        return StageError(f"{executed.name} failed: {cause}\nThe notebook, as far as it got: {executed}")
    if isinstance(error, DeadKernelError):
        return StageError(
            f"The kernel of {executed.name} died. The same command, with the same --out, resumes."
        )
    return error
