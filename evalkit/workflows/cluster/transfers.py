"""The driver's own files that nodes need. No file system is shared, so they travel through Ray."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

from evalkit.core.files import cache_dir, cached_file, digest, file_sha256
from evalkit.runtimes.llamacpp import converter
from evalkit.stages.prepare.lineup import Lineup
from evalkit.study import Study, build_study

CONVERTER = "converter"
_CONVERTER_FILES = ("convert_hf_to_gguf.py", "conversion/**/*.py", "gguf-py/gguf/**/*.py")


class Parcel(NamedTuple):
    """A file or folder. It keeps its name on a node, since the converter reads that into the GGUF."""

    origin: Path
    hashes: dict[str, str]  # by file, counted from the folder that holds `origin`

    @property
    def depot(self) -> Path:
        """On a node, the folder that holds it."""
        return cache_dir("received") / digest(self.origin, self.hashes)

    @property
    def place(self) -> Path:
        return self.depot / self.origin.name


Parcels = dict[str, Parcel]  # by path as the study has it, or CONVERTER


def _parcel(origin: Path, files: list[Path]) -> Parcel:
    return Parcel(origin, {str(file.relative_to(origin.parent)): file_sha256(file) for file in files})


def pack(lineup: Lineup) -> Parcels:
    """Nodes fetch what is on the Hub for themselves, and sets travel as items."""
    study, parcels = lineup.study, {}
    for source in lineup.sources.values():
        if source.folder and not source.repo:
            files = [source.folder / file for file in (*source.weights, *source.settings)]
            parcels[source.name] = _parcel(Path(source.name), files)
    for path in (path for variant in study.variants for path in (variant.imatrix, variant.calibration)):
        if path and Path(path).is_file():
            parcels[path] = _parcel(Path(path), [Path(path)])
    on_llama = (lineup.sources[each.name] for each in study.variants if each.runtime == "llama.cpp")
    if not all(source.header for source in on_llama):
        found = converter.locate(study.llama_cpp_source)
        files = [file for pattern in _CONVERTER_FILES for file in sorted(found.glob(pattern))]
        parcels[CONVERTER] = _parcel(found, files or [found])
    return parcels


def unpacked(study: Study, parcels: Parcels) -> Study:
    """On a node: the study, with the node's own copies in place of the driver's files."""
    places = {path: str(parcel.place) for path, parcel in parcels.items()}

    def moved(entry: dict[str, Any]) -> dict[str, Any]:
        keys = entry.keys() & {"model", "imatrix", "calibration"}
        return entry | {key: places.get(entry[key], entry[key]) for key in keys}

    content = moved(study.dump()) | {"llama_cpp_source": None}
    content["variants"] = [moved(variant) for variant in study.dump()["variants"]]
    if parcel := parcels.get(CONVERTER):
        if parcel.place.is_dir():
            content["llama_cpp_source"] = str(parcel.place)
        else:  # where the node would have put its own download
            cached_file("converter", parcel.origin.name, lambda file: shutil.copyfile(parcel.place, file))
    return build_study(content)


def as_on_driver(content: Any, parcels: Parcels) -> Any:
    """On a node: results, with the driver's paths in place of the node's copies."""
    if isinstance(content, dict):
        return {as_on_driver(key, parcels): as_on_driver(value, parcels) for key, value in content.items()}
    if isinstance(content, list):
        return [as_on_driver(value, parcels) for value in content]
    for parcel in parcels.values() if isinstance(content, str) else ():
        content = content.replace(str(parcel.place), str(parcel.origin))
    return content
