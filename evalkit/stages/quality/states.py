"""The reference's distributions, kept for the other variants without keeping its logits.

Its last hidden state is some forty times smaller, and gives the same logits through its output layer,
which is read from the model's own file. That is tried on real logits first. Where it does not hold (soft
caps, scaling, a bias, a rounded or quantized layer), the logits themselves are kept.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import GGMLQuantizationType
from gguf.quants import dequantize
from numpy.lib.format import write_array_header_1_0
from numpy.typing import NDArray

from evalkit.core.files import atomic, file_sha256, write_json
from evalkit.models.checkpoint import safetensors_header
from evalkit.models.gguf_file import Tensor, read_header
from evalkit.runtimes.protocols import Floats, Logits
from evalkit.stages.quality.divergence import measure

EXACT_ENOUGH = 1e-6  # mean KL divergence of the rebuilt logits from the real ones
_HELD_BYTES = 2**30
_SLICE_ROWS = 8192


class ReferenceStates:
    """A folder with a file for each window: hidden states in float32, or else logits in float16.

    Any bytes make numbers, so each file has its hash beside it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._described = folder / "output_layer.json"
        self._layer: OutputLayer | None = None
        self._rebuilds: bool | None = None

    def has(self, window: str) -> bool:
        file = self._folder / f"{window}.npy"
        return _is_sealed(file) and (np.load(file, mmap_mode="r").dtype == np.float16 or self._has_layer)

    @cached_property
    def _has_layer(self) -> bool:
        """The states are found by the weights' content, so the path may hold other weights by now."""
        if not _is_sealed(self._described):
            return False
        tensor, sha256 = self._description()
        return Path(tensor.path).is_file() and file_sha256(Path(tensor.path)) == sha256

    @contextmanager
    def writing(self, window: str, rows: int, model: Path) -> Iterator[Callable[[Logits], None]]:
        """Takes a window block by block, so that a long one is never in memory, and keeps its first `rows`."""
        with atomic(target := self._folder / f"{window}.npy") as partial, partial.open("wb") as file:
            left = rows

            def add(block: Logits) -> None:
                nonlocal left
                states = self._condense(block, model)[:left]
                if not file.tell():
                    header = {"descr": states.dtype.str, "fortran_order": False}
                    write_array_header_1_0(file, header | {"shape": (rows, states.shape[1])})
                file.write(states.tobytes())
                left -= len(states)

            yield add
        _seal(target)

    def _condense(self, block: Logits, model: Path) -> NDArray[Any]:
        if self._rebuilds is None:
            tensor = _find_output_layer(model, block)
            self._rebuilds = tensor is not None
            if tensor:
                write_json(self._described, [*tensor, file_sha256(Path(tensor.path))])
                _seal(self._described)
        if self._rebuilds:
            assert block.hidden is not None, "the runtime gave hidden states for only some positions"
            return block.hidden
        # Half precision is exact enough once the likely tokens are near zero.
        return np.maximum(block.values - block.values.max(axis=1, keepdims=True), -6e4).astype(np.float16)

    def logits(self, window: str, rows: slice) -> Floats:
        states = np.load(self._folder / f"{window}.npy", mmap_mode="r")[rows]
        if states.dtype == np.float16:
            return np.array(states, np.float32)
        self._layer = self._layer or OutputLayer(self._description()[0])
        return self._layer.logits(np.array(states))

    def _description(self) -> tuple[Tensor, str]:
        """The output layer, and the hash of the file that it is in."""
        shape, kind, path, offset, sha256 = json.loads(self._described.read_bytes())
        return Tensor(tuple(shape), GGMLQuantizationType(kind), path, offset), sha256


def _seal(file: Path) -> None:
    with atomic(file.with_suffix(".sha256")) as partial:
        partial.write_text(file_sha256(file))


def _is_sealed(file: Path) -> bool:
    try:
        sound = file.with_suffix(".sha256").read_bytes() == file_sha256(file).encode()
        file.parent.touch()  # when it was last used, for pruning
    except OSError:
        return False
    return sound


class OutputLayer:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        rows, width = tensor.shape
        self._held: Floats | None = None
        if 4 * rows * width <= _HELD_BYTES:
            self._held = np.empty((rows, width), np.float32)
            for start, part in self._read():
                self._held[start : start + len(part)] = part
        self._logits = np.empty((0, rows), np.float32)

    def _read(self) -> Iterator[tuple[int, Floats]]:
        tensor = self.tensor
        row_bytes = tensor.size_bytes // tensor.shape[0]
        for start in range(0, tensor.shape[0], _SLICE_ROWS):
            count = min(_SLICE_ROWS, tensor.shape[0] - start) * row_bytes
            raw = np.fromfile(tensor.path, np.uint8, count, offset=tensor.offset + start * row_bytes)
            yield start, dequantize(raw.reshape(-1, row_bytes), tensor.type)

    def logits(self, hidden: Floats) -> Floats:
        """Good until the next call."""
        if len(self._logits) < len(hidden):
            self._logits = np.empty((len(hidden), self.tensor.shape[0]), np.float32)
        logits = self._logits[: len(hidden)]
        for start, part in self._read() if self._held is None else [(0, self._held)]:
            np.matmul(hidden, part.T, out=logits[:, start : start + len(part)])
        return logits


def _find_output_layer(model: Path, sample: Logits) -> Tensor | None:
    """The tensor in the model's files that turns the sample's hidden states into its logits, if one does."""
    if sample.hidden is None:
        return None
    rows = slice(0, 16)
    for tensor in _tensors(model):
        if tensor.shape == (sample.values.shape[1], sample.hidden.shape[1]):
            try:
                rebuilt = OutputLayer(tensor).logits(sample.hidden[rows])
            except NotImplementedError:  # a type that the gguf package cannot unpack
                continue
            compared = measure(rebuilt, np.zeros(len(rebuilt), int), sample.values[rows].copy())
            if compared.kl.mean() < EXACT_ENOUGH:
                return tensor
    return None


def _tensors(model: Path) -> Iterator[Tensor]:
    if model.is_file():
        yield from read_header(model).tensors.values()
        return
    for file in sorted(model.glob("*.safetensors")):
        for entry in safetensors_header(file).values():
            if entry["dtype"] in ("F32", "F16", "BF16"):
                yield Tensor(
                    tuple(entry["shape"]), GGMLQuantizationType[entry["dtype"]], str(file), entry["offset"]
                )
