"""The files that stand for a user's tables and functions. Each is named for its content.

A study always names the copy in the cache, so that it is the same study in every run folder. A run keeps its
own copy in inputs/, from which the cache is filled again wherever the run is opened.
"""

import copy
import hashlib
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path, PurePath
from typing import Any

from evalkit.core.errors import InputError
from evalkit.core.files import atomic, cache_dir, file_sha256
from evalkit.study.function_metric import FunctionMetric

FOLDER = "inputs"  # in the cache, and in a run folder
NAMES = r"\w+-[0-9a-f]{24}\.(?:parquet|json|py)"

Content = dict[str, Any]  # a dumped study


def is_stored(path: str) -> bool:
    return PurePath(path).parent.name == FOLDER and re.fullmatch(NAMES, PurePath(path).name) is not None


def plain_stem(path: str) -> str:
    """Without the hash."""
    return PurePath(path).stem.rpartition("-")[0] if is_stored(path) else PurePath(path).stem


def store(stem: str, suffix: str, content: bytes) -> str:
    stem = re.sub(r"\W", "_", stem[:40])
    file = cache_dir(FOLDER) / f"{stem}-{hashlib.sha256(content).hexdigest()[:24]}{suffix}"
    with atomic(file) as partial:
        partial.write_bytes(content)
    return str(file)


def _is_intact(file: Path) -> bool:
    return file.is_file() and file.stem.endswith(file_sha256(file)[:24])


def _copy(source: Path, target: Path) -> bool:
    """Whether `target` now holds what its name says."""
    if _is_intact(target):
        return True
    if not _is_intact(source):
        return False
    with atomic(target) as partial:
        shutil.copyfile(source, partial)
    return True


def _moved(content: Content, move: Callable[[str], str]) -> Content:
    """A copy, with `move` applied to every stored table and to the file of every function."""
    content = copy.deepcopy(content)
    places = [(spec, "path") for spec in content.get("sets", ())] + [(content.get("workload", {}), "log")]
    for holder, key in places:
        if is_stored(holder.get(key, "")):
            holder[key] = move(holder[key])
    for metrics in (spec.get("metrics", ()) for spec in content.get("sets", ())):
        for at, named in enumerate(map(FunctionMetric.parse, metrics)):
            if named:
                metrics[at] = str(named._replace(file=move(named.file)))
    return content


def files_of(content: Content) -> list[str]:
    found: list[str] = []

    def note(path: str) -> str:
        found.append(path)
        return path

    _moved(content, note)
    return found


def taken_in(content: Content, but: Collection[str] = ()) -> Content:
    """With its files in the cache as they are now, so that an edited function makes another study."""

    def take(path: str) -> str:
        file = Path(path)
        if path in but or (file.parent == cache_dir(FOLDER) and _is_intact(file)):
            return path
        if file.parent == cache_dir(FOLDER):
            raise InputError(
                f"{path} is gone from the cache, or damaged. Give the object again, or run the resolved.yaml "
                "of a run that has it."
            )
        try:
            return store(plain_stem(path), file.suffix, file.read_bytes())
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Check the path.") from None

    return _moved(content, take)


def restored(content: Content, run_folder: Path) -> Content:
    """With this machine's cache in place of its author's. Only a measurement misses a file that is lost."""

    def restore(path: str) -> str:
        if not is_stored(path):
            return path
        cached = cache_dir(FOLDER) / PurePath(path).name
        _copy(run_folder / FOLDER / cached.name, cached)
        return str(cached)

    return _moved(content, restore)


def kept(content: Content, run_folder: Path) -> Content:
    """Copy its files into the run folder. What is returned names those copies, wherever the folder is moved.

    Earlier ones go, since they may hold rows that were taken out on purpose; but not those of a study that
    the folder keeps aside.
    """
    aside = (
        file.read_text(errors="replace")
        for file in run_folder.glob("records/*/manifest.json")
        if file.is_file()
    )
    named = " ".join([*files_of(content), *aside])
    for file in (run_folder / FOLDER).glob("*"):
        if is_stored(str(file)) and file.name not in named:
            file.unlink()

    def keep(path: str) -> str:
        own = Path(FOLDER, PurePath(path).name)
        return str(own) if is_stored(path) and _copy(cache_dir(FOLDER) / own.name, run_folder / own) else path

    return _moved(content, keep)
