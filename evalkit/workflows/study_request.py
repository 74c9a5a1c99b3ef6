"""What a user asked for: a study and the changes to it, in any of the forms that commands and notebooks take."""

import json
import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evalkit.core.errors import InputError
from evalkit.core.files import bundled, cache_dir
from evalkit.run import Run
from evalkit.run.manifest import RequestEntry
from evalkit.study import Overrides, Study, build_study, load_study, parse_overrides
from evalkit.study.loading import study_in
from evalkit.study.stored import FOLDER, files_of, taken_in
from evalkit.workflows.trust import enclosing_run, named_code, refuse_code

StudyLike = Study | Mapping[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True)
class StudyRequest:
    study: Study  # with the overrides applied, and no defaults filled in
    study_file: str | None
    folder: str  # what the study's paths are relative to
    overrides: dict[str, Any]

    def dump(self) -> RequestEntry:
        return RequestEntry(**{**vars(self), "study": self.study.dump()})

    @classmethod
    def of_run(cls, run: Run) -> "StudyRequest":
        stored = run.info.request
        study, overrides = study_in(run, stored.study), json.dumps(stored.overrides)
        for then, now in zip(files_of(stored.study), files_of(study.dump()), strict=False):
            overrides = overrides.replace(
                json.dumps(then)[1:-1], json.dumps(now)[1:-1]
            )  # the cache may have moved
        return cls(study, stored.study_file, stored.folder, json.loads(overrides))

    def amended(self, overrides: Overrides) -> "StudyRequest":
        """Paths in the new overrides count from the working folder."""
        changes = parse_overrides(overrides)
        earlier = {key: value for key, value in self.overrides.items() if key not in changes}
        before = self.study.dump()
        study = _with_files_stored(build_study(before, changes, where="--set"), but=files_of(before))
        return replace(self, study=study, overrides=earlier | changes)

    def refuse_received_code(self) -> None:
        """A study file inside a run folder, such as its resolved.yaml, is a part of that folder."""
        if self.study_file and (run := enclosing_run(Path(self.study_file))):
            refuse_code(run, self._code())

    def _code(self) -> Iterator[str]:
        if folder := own_notebooks(self.folder):
            yield f"the notebooks in {folder}"
        yield from named_code(self.study)

    def command(self, run: Run) -> str:
        """It repeats the study. The run's own copy serves where no file and overrides would give the same."""
        ray = ["--ray", address] if (address := run.info.cluster) else []
        verb = "estimate" if run.info.estimated else "run"
        if not self._repeats():
            return shlex.join(["evalkit", verb, str(run.resolved_study), *ray])
        return shlex.join(["evalkit", verb, str(self.study_file), *as_flags(self.overrides), *ray])

    def _repeats(self) -> bool:
        try:
            if self.study_file is None:
                return False
            study = load_study(self.study_file, self.overrides)
            in_cache = any(Path(file).parent == cache_dir(FOLDER) for file in files_of(study.dump()))
            return not in_cache and _with_files_stored(study) == self.study  # the cache may be emptied
        except InputError:
            return False


def _with_files_stored(study: Study, but: Collection[str] = ()) -> Study:
    content = study.dump()
    return study if (stored := taken_in(content, but)) == content else build_study(stored)


def own_notebooks(folder: str) -> Path | None:
    """Those beside a study, as `evalkit init` leaves them. In a run folder they are only what was executed."""
    notebooks = Path(folder, "notebooks")
    is_a_run = os.path.exists(Path(folder, "manifest.json"))  # noqa: PTH110 (Path raises where it may not look)
    return notebooks if os.path.isdir(notebooks) and not is_a_run else None  # noqa: PTH112


def changes_to(measured: Study, overrides: Overrides) -> dict[str, Any]:
    """The overrides for a study that has run. A section that is replaced whole keeps what was measured."""
    changes = parse_overrides(overrides)
    if isinstance(changes.get("machine"), dict):
        changes["machine"] = {"name": measured.machine.name, **changes["machine"]}
    if isinstance(changes.get("workload"), dict) and measured.workload.output_tokens == 0:
        changes["workload"] = {"output_tokens": 0, **changes["workload"]}
    return changes


def as_flags(overrides: dict[str, Any]) -> list[str]:
    return [word for key, value in overrides.items() for word in ("--set", _setting(key, value))]


def _setting(key: str, value: Any) -> str:
    plain = f"{key}={value}"
    try:
        reads_back = isinstance(value, str) and parse_overrides([plain]) == {key: value}
    except InputError:
        reads_back = False
    return plain if reads_back else f"{key}={json.dumps(value, ensure_ascii=False)}"


def study_file(given: str | os.PathLike[str]) -> Path:
    """The file, or else the ready study of that name, such as `quickstart`."""
    path, ready = Path(given).expanduser().absolute(), bundled("params") / f"{given}.yaml"
    return ready if not path.is_file() and Path(given).name == str(given) and ready.is_file() else path


def make_request(study: StudyLike | None, overrides: Overrides = None) -> StudyRequest:
    """Without a study, the overrides are the whole of it."""
    changes = parse_overrides(overrides)
    if study is None or isinstance(study, Study | Mapping):
        content = study.dump() if isinstance(study, Study) else study or {}
        return StudyRequest(_with_files_stored(build_study(content, changes)), None, str(Path.cwd()), changes)
    file = study_file(study)
    return StudyRequest(_with_files_stored(load_study(file, changes)), str(file), str(file.parent), changes)
