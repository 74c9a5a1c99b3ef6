"""The measuring stages on a Ray cluster. Each kind of node fills a run folder, and those are merged."""

import contextlib
import os
from collections.abc import Collection, Iterator

from evalkit.core.progress import FILE_VARIABLE
from evalkit.run import Run
from evalkit.workflows.check import Checked
from evalkit.workflows.cluster import scoring, stages
from evalkit.workflows.cluster.kinds import open_kinds, survey
from evalkit.workflows.cluster.pool import check_address, connected
from evalkit.workflows.cluster.transfers import pack
from evalkit.workflows.console import Display
from evalkit.workflows.merge import Part, check_parts, join
from evalkit.workflows.run_setup import STAGES
from evalkit.workflows.study_request import StudyRequest

__all__ = ["check_address", "measure"]

_STEPS = {"quantize": stages.quantize, "quality": scoring.score, "speed": stages.time}


def measure(
    address: str, run: Run, request: StudyRequest, checked: Checked, wanted: Collection[str], display: Display
) -> None:
    """Take the measuring stages among `wanted`, and leave `run` ready for the cost stage."""
    kinds = open_kinds(run, request, checked)
    run.update_manifest(cluster=address, afterwards=[])
    if _STEPS.keys() & set(wanted):
        with _progress_on(display), connected(address, display) as pool:
            pool.uploads = pack(checked.resolved)
            survey(pool, kinds)
            unbuilt = [kind for kind in kinds if kind.run.table("variants").empty]
            for stage, step in _STEPS.items():
                if due := kinds if stage in wanted else unbuilt if stage == "quantize" else []:
                    display.say(f"[{STAGES.index(stage) + 1}/{len(STAGES)}] {stage}")
                    step(pool, due, checked)
                    display.update()
    for each in (run, *(kind.run for kind in kinds)):
        each.update_manifest(command=request.command(run))
    parts = [Part(kind.run) for kind in kinds]
    check_parts(parts)
    join(parts, run)


@contextlib.contextmanager
def _progress_on(display: Display) -> Iterator[None]:
    os.environ[FILE_VARIABLE] = str(display.events)
    try:
        yield
    finally:
        del os.environ[FILE_VARIABLE]
