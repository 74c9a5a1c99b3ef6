"""Importance matrices, in the two formats that llama-imatrix writes."""

import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from evalkit.core.errors import InputError

Importance = dict[str, NDArray[np.float32]]  # by tensor: the mean square of each input, a row for each expert


def read_importance(path: Path) -> Importance:
    try:
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"
        importance = _read_gguf(path) if is_gguf else _read_legacy(path.read_bytes())
    except OSError as error:
        raise InputError(f"imatrix: {path}: {error.strerror}.") from None
    except (ValueError, KeyError, IndexError, struct.error):
        importance = {}
    if not importance or not all(np.isfinite(values).all() for values in importance.values()):
        raise InputError(
            f"imatrix: {path} is not a sound llama-imatrix file. A text goes under 'calibration'."
        )
    return importance


def _read_gguf(path: Path) -> Importance:
    from gguf import GGUFReader

    tensors = {tensor.name: np.asarray(tensor.data) for tensor in GGUFReader(path).tensors}
    names = [name.removesuffix(".in_sum2") for name in tensors if name.endswith(".in_sum2")]
    return {name: mean_squares(tensors[f"{name}.in_sum2"], tensors[f"{name}.counts"]) for name in names}


def mean_squares(sums: NDArray[np.floating], counts: NDArray[np.floating]) -> NDArray[np.float32]:
    """An expert that no token reached gets even weights."""
    counts = counts.reshape(-1, 1)
    return np.where(counts > 0, sums.reshape(len(counts), -1) / np.maximum(counts, 1), 1).astype(np.float32)


def _read_legacy(content: bytes) -> Importance:
    importance, position = {}, 4
    for _ in range(struct.unpack_from("<I", content)[0]):
        (length,) = struct.unpack_from("<I", content, position)
        name, calls, count = struct.unpack_from(f"<{length}sII", content, position + 4)
        position += 12 + length
        importance[name.decode()] = np.frombuffer(content, np.float32, count, position) / np.float32(
            max(calls, 1)
        )
        position += 4 * count
    return importance


def write_importance(path: Path, importance: Importance) -> None:
    from gguf import GGUFWriter

    writer = GGUFWriter(path, "imatrix")
    for name, values in importance.items():
        writer.add_tensor(f"{name}.in_sum2", values)
        writer.add_tensor(f"{name}.counts", np.ones((len(values), 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
