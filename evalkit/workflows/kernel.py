"""Executing one notebook with papermill, on this very interpreter, whatever kernels are registered."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import papermill
import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from evalkit.core.errors import InputError, StageError

_TICK_S = 0.25


def execute(
    notebook: Path,
    executed: Path,
    parameters: dict[str, Any],
    environment: dict[str, str],
    log_file: Path,
    tick: Callable[[], None],
) -> None:
    """`tick` is called while it runs. The kernel ends when this does, and its workers with it."""
    for name in ("papermill", "papermill.translators"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for file in (executed, log_file):
        file.parent.mkdir(parents=True, exist_ok=True)
    kernels: list[psutil.Process] = []
    stopping = False

    with log_file.open("ab") as log, tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as pool:

        class OwnKernel(AsyncKernelManager):
            @property
            def kernel_spec(self) -> KernelSpec:
                command = [sys.executable, "-P", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
                command.append(
                    "--IPKernelApp.ignore_cwd=True"
                )  # it may be a received folder; older IPython ignores -P
                return KernelSpec(argv=command, language="python", display_name="Python 3")

            async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
                self.transport, self.ip = "ipc", f"{scratch}/k"  # no port for others on the machine to find
                own = {**os.environ, **environment, "IPYTHONDIR": scratch}
                await super().start_kernel(**options, env=own, stdout=log, stderr=log)
                kernels.append(psutil.Process(self.provisioner.pid))  # type: ignore[union-attr]
                if stopping:
                    kernels[-1].kill()

        # In a thread, so that Ctrl-C stays with the caller, and so that it works inside another notebook.
        running = pool.submit(
            papermill.execute_notebook,
            str(notebook).replace("{", "{{").replace("}", "}}"),
            str(executed).replace("{", "{{").replace("}", "}}"),
            parameters,
            kernel_name="python3",
            language="python",
            progress_bar=False,
            kernel_manager_class=OwnKernel,
            start_timeout=300,
        )
        try:
            while not wait([running], _TICK_S).done:
                tick()
            tick()
        finally:
            stopping = True
            for kernel in kernels:
                with contextlib.suppress(psutil.NoSuchProcess):
                    kernel.kill()
    _raise_in_own_words(running.exception(), executed)


def _raise_in_own_words(error: BaseException | None, executed: Path) -> None:
    if isinstance(error, papermill.PapermillExecutionError):
        if error.ename == InputError.__name__:
            raise InputError(error.evalue)
        cause = error.evalue if error.ename == StageError.__name__ else f"{error.ename}: {error.evalue}"
        raise StageError(f"{executed.name} failed: {cause}\nThe notebook, as far as it got: {executed}")
    if isinstance(error, DeadKernelError):
        raise StageError(
            f"The kernel of {executed.name} died. The same command, with the same --out, resumes."
        )
    if error:
        raise error
