"""Python objects in a study. Each becomes a file at once, so that all that follows sees only paths."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from evalkit.core.errors import InputError
from evalkit.study.function_metric import FunctionMetric
from evalkit.study.function_source import standalone
from evalkit.study.stored import store


def _is_a(value: object, package: str, *classes: str) -> bool:
    """Without importing the package, which whoever made the value has done."""
    module = sys.modules.get(package)
    return module is not None and any(isinstance(value, getattr(module, name, ())) for name in classes)


def as_plain(value: Any, key: str = "") -> Any:
    """A copy that JSON can hold. `key` is the value's dotted place in the study, for errors."""
    if value is None or isinstance(value, str | int | float):
        return value
    if _is_a(value, "datasets", "DatasetDict", "IterableDatasetDict"):
        splits = [*map(str, value)] or ["test"]
        raise InputError(
            f"{key}: this holds splits ({', '.join(splits)}). Give one, as in data['{splits[-1]}']."
        )
    if isinstance(value, Mapping):
        return {name: as_plain(each, f"{key}.{name}".lstrip(".")) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(each, f"{key}.{at}") for at, each in enumerate(value)]
    try:
        return _converted(value)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _converted(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if _is_a(value, "numpy", "generic"):
        return value.item()
    if _is_a(value, "pandas", "DataFrame", "Series"):
        from evalkit.study.frames import frame_file

        return store("dataframe", *frame_file(value))
    if _is_a(value, "datasets", "Dataset"):
        from evalkit.study.frames import dataset_file

        return store("dataset", *dataset_file(value))
    if _is_a(value, "datasets", "IterableDataset"):
        raise InputError(
            "a stream cannot be stored. Give its rows, as in Dataset.from_list(list(data.take(500)))."
        )
    if hasattr(value, "to_pandas"):
        raise InputError("this is neither a pandas DataFrame nor a Dataset. Convert it with .to_pandas().")
    if callable(value):
        name, source = standalone(value)
        return str(FunctionMetric(store(name, ".py", source.encode()), name))
    return value
