"""The study that was last opened in this project, with which a notebook that names none goes on."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from evalkit.core.files import write_json
from evalkit.core.project import from_project, project_folder
from evalkit.run import Run


class LastOpened(BaseModel):
    """With neither `study` nor `model`, the study is the one in the run folder."""

    run_dir: str
    named_folder: bool  # whether its user chose it, and not evalkit
    study: str = ""
    model: str = ""

    @property
    def run(self) -> Run:
        return Run(self.run_dir)


def _file() -> Path:
    return project_folder() / "outputs" / ".last_opened.json"


def remember(last: LastOpened) -> None:
    """Paths count from the project, so that a copy of it goes on with its own files."""
    paths = {
        "run_dir": from_project(Path(last.run_dir)),
        "study": last.study and from_project(Path(last.study)),
    }
    with suppress(OSError):  # a script may run in a folder that it cannot write to
        write_json(_file(), last.model_dump() | paths)


def last_opened() -> LastOpened | None:
    """None also where its run folder has been removed."""
    try:
        last = LastOpened.model_validate_json(_file().read_bytes())
    except (OSError, ValueError):
        return None
    last.run_dir = str(project_folder() / last.run_dir)
    if last.study:
        last.study = str(project_folder() / last.study)
        if not Path(last.study).is_file():
            last.study = last.model = ""
    return last if (last.run.path / "manifest.json").is_file() else None
