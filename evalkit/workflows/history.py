"""A study's dated run folders: making them, finding the latest, and removing old ones."""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from evalkit.core.errors import InputError
from evalkit.core.files import atomic, locked
from evalkit.run import Folder, Run
from evalkit.study import Study
from evalkit.workflows.compare import has_results, require_results
from evalkit.workflows.run_setup import holding
from evalkit.workflows.trust import stray_links

LATEST, INDEX, PIN = "latest", "index.html", "pinned"
_LOCK = ".lock"
_DATED = re.compile(r"\d{4}-\d\d-\d\dT\d{6}Z(-\d+)?")


def home_of(study: Study) -> Path:
    return Path("outputs", study.folder_name).absolute()


def new_folder(study: Study) -> Path:
    stamp, home = datetime.now(UTC).strftime("%Y-%m-%dT%H%M%SZ"), home_of(study)
    home.mkdir(parents=True, exist_ok=True)
    # After the second's last, though `keep` may have freed an earlier name: names are what runs are sorted by.
    taken = (_order(path)[1] for path in home.glob(f"{stamp}*") if _DATED.fullmatch(path.name))
    for number in count(1 + max(taken, default=0)):
        folder = home / (stamp if number == 1 else f"{stamp}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


@contextlib.contextmanager
def recording(study: Study, out: Folder | None, keep: int | None = None) -> Iterator[Run]:
    """Hold `out`, or else a new dated folder. However the run ends, its study's history is then tidied."""
    run = Run(out or new_folder(study))
    if run.path.is_symlink() and run.path.name == LATEST:  # another run may move the link
        run = Run(run.path.resolve())
    try:
        with holding(run):
            if not out:
                run.update_manifest(dated=run.path.name)
            yield run
    finally:
        # A received folder may call itself dated, which must not make a history of the folder above it.
        if is_dated(run.path) and (not out or _is_history(run.path.parent)):
            try:
                tidy(run.path.parent, keep, spared=run.path)
            except OSError as error:  # the run's own outcome matters more
                print(f"Warning: {run.path.parent} could not be brought up to date: {error}", file=sys.stderr)


@contextlib.contextmanager
def baseline_of(study: Study, out: Folder | None) -> Iterator[Run | None]:
    """The study's baseline, safe from removal: for good, unless it was named as `latest`."""
    given = Path(study.baseline or "")
    folder: Path | None = given.resolve()
    if folder == home_of(study).resolve() / LATEST and not given.exists():
        folder = _newest_with_results(home_of(study), out)
    if not (study.baseline and folder):
        yield None
        return
    baseline = Run(folder)
    if out and Run(out).path.resolve() == baseline.path:
        raise InputError(f"baseline: {given} is this run's own folder. Run into another.")

    def refuse() -> None:
        raise InputError(f"{given} is still being written. Wait for it, or name another run.")

    with contextlib.ExitStack() as held:
        try:
            if removable := is_dated(baseline.path) and os.access(baseline.path, os.W_OK):
                held.enter_context(locked(baseline.work / "lock", shared=True, on_wait=refuse))
            require_results(baseline)
        except InputError as error:
            raise InputError(f"baseline: {error}") from None
        if removable and given.name != LATEST:
            (baseline.path / PIN).touch()
        yield baseline


def _newest_with_results(home: Path, out: Folder | None) -> Path | None:
    """Runs that stop short of a report, as with `--only quality`, never become `latest`."""
    for folder in reversed(dated_runs(home.resolve()) if home.is_dir() else []):
        with contextlib.suppress(InputError):  # a damaged one
            other = not out or Run(out).path.resolve() != folder
            if other and _state(folder) != "running" and has_results(Run(folder)):
                return folder
    return None


def _is_history(home: Path) -> bool:
    return (home / _LOCK).is_file() and not (home / _LOCK).is_symlink()


def _order(folder: Path) -> tuple[str, int]:
    stamp, _, number = folder.name.partition("Z-")
    return stamp.removesuffix("Z"), int(number or 1)


def is_dated(folder: Path) -> bool:
    """Made by evalkit under this very name, so neither a copy nor a folder that `--out` named.

    Locks and pins are written into these, so one with links from elsewhere does not count.
    """
    try:
        plain = bool(_DATED.fullmatch(folder.name)) and not folder.is_symlink()
        return plain and Run(folder).info.dated == folder.name and not stray_links(Run(folder))
    except (InputError, OSError):
        return False


def dated_runs(home: Path) -> list[Path]:
    """Oldest first."""
    return sorted(filter(is_dated, home.iterdir()), key=_order)


def tidy(home: Path, keep: int | None, spared: Path | None = None) -> None:
    """Point `latest` at the newest complete run, remove what `keep` has no room for, and write the index."""
    from evalkit.workflows.trends import Listed, write_index

    with locked(home / _LOCK):
        states = {folder: _state(folder) for folder in dated_runs(home)}
        link = home / LATEST
        complete = [folder for folder, state in states.items() if state == "complete"]
        if complete and (link.is_symlink() or not link.exists()):
            with atomic(link) as partial:
                partial.symlink_to(complete[-1].name)
        linked = {path.resolve() for path in home.iterdir() if path.is_symlink() and path != link}
        pinned = {folder for folder in states if (folder / PIN).exists() or folder.resolve() in linked}
        unpinned = [folder for folder in states if folder not in pinned]
        for folder in unpinned[:-keep] if keep else ():
            if folder not in (spared, *complete[-1:]) and _remove(folder):
                del states[folder]
        marks = {LATEST: complete[-1:], PIN: pinned}
        runs = [
            Listed(each, states[each], [mark for mark in marks if each in marks[mark]]) for each in states
        ]
        write_index(home / INDEX, runs)


def _give_up() -> None:
    raise BlockingIOError


def _state(folder: Path) -> str:
    try:
        with locked(Run(folder).work / "lock", shared=True, on_wait=_give_up):
            pass
    except BlockingIOError:
        return "running"
    except OSError:  # read-only, so nothing is writing to it
        pass
    return "complete" if Run(folder).report.is_file() else "unfinished"


def _remove(folder: Path) -> bool:
    """Unless a run is writing to it, or is being compared with it."""
    try:
        with locked(Run(folder).work / "lock", on_wait=_give_up):
            if (folder / PIN).exists():
                return False
            shutil.rmtree(folder)
    except BlockingIOError:
        return False
    return True
