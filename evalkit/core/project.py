"""The project's folder. A notebook's kernel starts beside the notebook, but its user thinks from the project."""

import os
from pathlib import Path

STUDY = "study.yaml"


def project_folder() -> Path:
    here = Path.cwd()
    return here.parent if here.name == "notebooks" and not (here / STUDY).exists() else here


def locate(path: str | os.PathLike[str]) -> Path:
    """From the working folder if it is there or starts with `..`, and else from the project's."""
    given = os.path.expanduser(path)  # noqa: PTH111 (Path raises on ~$log.xlsx)
    from_here = os.path.lexists(given) or given.startswith("..")
    return Path(os.path.normpath((Path.cwd() if from_here else project_folder()) / given))


def from_project(path: Path) -> str:
    """As a user of the project would write it."""
    return str(path.relative_to(project_folder()) if path.is_relative_to(project_folder()) else path)
