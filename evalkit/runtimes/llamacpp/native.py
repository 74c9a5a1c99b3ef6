"""The C API's model, context, tokenizer and graph, with their errors turned into exceptions."""

import ctypes
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import llama_cpp as lib
import numpy as np
from llama_cpp._ggml import libggml
from llama_cpp.llama_chat_format import Jinja2ChatFormatter
from numpy.typing import NDArray

from evalkit.core.errors import StageError
from evalkit.core.messages import Message
from evalkit.runtimes.llamacpp.server import MICRO_BATCH
from evalkit.runtimes.protocols import Floats
from evalkit.runtimes.runtime import Build

Row = tuple[int, int, Sequence[int], bool]  # token, position, sequences, whether its output is wanted
_GPUS = {"cuda": "CUDA{}", "metal": "MTL{}"}
_LOG_ERROR = 4
_NO_TOKENS = (lib.llama_token * 1)()
_errors: deque[str] = deque(maxlen=3)


@lib.llama_log_callback
def _log(level: int, text: bytes, _: object) -> None:
    if level == _LOG_ERROR:
        line = text.decode(errors="replace")
        _errors.append(line.strip())
        sys.stderr.write(line)


lib.llama_log_set(_log, None)
lib.llama_backend_init()
libggml.ggml_backend_dev_by_name.restype = ctypes.c_void_p


def failure(what: str) -> StageError:
    return StageError(f"llama.cpp could not {what}. {' '.join(_errors)}".strip())


def load_vocabulary(path: Path) -> Any:
    params = lib.llama_model_default_params()
    params.vocab_only = True
    if not (model := lib.llama_model_load_from_file(bytes(path), params)):
        raise failure(f"read {path.name}")
    return model


def _devices(device: str, count: int) -> Any:
    """A list that ends in null. Left to choose, llama.cpp takes any GPU that it finds, or silently none."""
    if device == "cpu":
        return (ctypes.c_void_p * 1)()
    gpus = [libggml.ggml_backend_dev_by_name(_GPUS[device].format(place).encode()) for place in range(count)]
    if not gpus[0]:
        raise StageError(
            f"device: {device} was asked for, but this build of llama-cpp-python finds no such GPU. "
            f"Reinstall it with CMAKE_ARGS=-DGGML_{device.upper()}=on, or use device: cpu."
        )
    if not all(gpus):
        raise StageError(f"gpus_per_replica is {count}, and llama.cpp finds {sum(map(bool, gpus))} of them.")
    return (ctypes.c_void_p * (count + 1))(*gpus)


class LlamaModel:
    def __init__(self, build: Build, threads: int, mapped: bool = False) -> None:
        self._devices = _devices(build.device, build.gpus_per_replica)
        params = lib.llama_model_default_params()
        params.devices = ctypes.addressof(self._devices)
        split = build.gpus_per_replica > 1
        params.split_mode = lib.LLAMA_SPLIT_MODE_LAYER if split else lib.LLAMA_SPLIT_MODE_NONE
        params.n_gpu_layers = 0 if build.device == "cpu" else build.gpu_layers or -1
        # Mapped weights that are then repacked count twice in the resident size, and load lazily.
        params.load_mode = lib.LLAMA_LOAD_MODE_MMAP if mapped else lib.LLAMA_LOAD_MODE_NONE
        self.handle = lib.llama_model_load_from_file(bytes(Path(build.path)), params)
        if not self.handle:
            raise failure(f"load {Path(build.path).name}")
        self.build = build
        self.recurrent = lib.llama_model_is_recurrent(self.handle) or lib.llama_model_is_hybrid(self.handle)
        self.threads = (threads, threads)  # prefill, decode
        self.vocabulary = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(self.handle))

    def facts(self) -> dict[str, Any]:
        """Layers that do not fit on the GPU fail the load, so those that were asked for are there."""
        total = lib.llama_model_n_layer(self.handle) + 1  # the output layer counts as one
        on_gpu = 0 if self.build.device == "cpu" else self.build.gpu_layers or total
        placement = (
            "CPU" if not on_gpu else "GPU" if on_gpu >= total else f"{on_gpu} of {total} layers on the GPU"
        )
        features = re.findall(r"(\w+) = 1\b", lib.llama_print_system_info().decode())
        return {"placement": placement, "build_features": features}


class LlamaContext:
    """A KV cache shared by its sequences, and a batch to feed it. The settings are llama-server's."""

    def __init__(
        self, model: LlamaModel, *, tokens: int, sequences: int, batch: int, **settings: Any
    ) -> None:
        self._batch: Any = None
        self.handle = None
        params = lib.llama_context_default_params()
        params.n_ctx, params.n_seq_max = max(tokens, sequences), sequences
        params.n_batch, params.n_ubatch = batch, min(batch, MICRO_BATCH)
        params.n_threads_batch, params.n_threads = model.threads
        params.kv_unified, params.swa_full = True, False
        params.type_k = params.type_v = _type_number(model.build.kv_cache)
        for name, value in settings.items():
            setattr(params, name, value)
        self.handle = lib.llama_init_from_model(model.handle, params)
        if not self.handle:
            raise failure(f"open a context of {tokens} tokens with a {model.build.kv_cache} KV cache")
        self.model, self.tokens = model, tokens
        self._memory = lib.llama_get_memory(self.handle)
        self._batch = own = lib.llama_batch_init(batch, 0, sequences)
        # Pointers and views are slow to make, and every step needs the same ones.
        self._columns = own.token, own.pos, own.n_seq_id, own.seq_id[:batch], own.logits
        self._view_of, self._view = (0, 0), np.empty(0, np.float32)

    def __del__(self) -> None:
        if self._batch is not None:
            lib.llama_batch_free(self._batch)
        if self.handle:
            lib.llama_free(self.handle)

    def decode(self, rows: Sequence[Row]) -> None:
        """Returns when the device has finished."""
        token, position, count, ids, wanted = self._columns
        for index, row in enumerate(rows):
            token[index], position[index], sequences, wanted[index] = row
            count[index] = len(sequences)
            for place, sequence in enumerate(sequences):
                ids[index][place] = sequence
        self._batch.n_tokens = len(rows)
        if status := lib.llama_decode(self.handle, self._batch):
            raise failure(f"evaluate a batch (status {status})")
        lib.llama_synchronize(self.handle)

    def logits(self, rows: int) -> Floats:
        """A view of the last batch's wanted rows, good until the next."""
        pointer = lib.llama_get_logits(self.handle)
        if (place := (ctypes.addressof(pointer.contents), rows)) != self._view_of:
            self._view_of, self._view = place, np.ctypeslib.as_array(pointer, (rows, self.model.vocabulary))
        return self._view

    def forget(self, sequence: int | None = None) -> None:
        if not self._memory:
            return
        if sequence is None:
            lib.llama_memory_clear(self._memory, False)
        else:
            lib.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def keep(self, sequence: int, tokens: int) -> None:
        if not lib.llama_memory_seq_rm(self._memory, sequence, tokens, -1):
            raise failure(f"wind a sequence back to {tokens} tokens")

    def save(self, sequence: int, file: IO[bytes]) -> None:
        if not lib.llama_state_seq_save_file(self.handle, _reopened(file), sequence, _NO_TOKENS, 0):
            raise failure("save a sequence in the folder for temporary files")

    def restore(self, sequence: int, file: IO[bytes]) -> None:
        count = ctypes.byref(ctypes.c_size_t())
        if not lib.llama_state_seq_load_file(self.handle, _reopened(file), sequence, _NO_TOKENS, 1, count):
            raise failure("restore a sequence")

    def copy(self, sequence: int, target: int) -> None:
        lib.llama_memory_seq_cp(self._memory, sequence, target, -1, -1)

    def set_threads(self) -> None:
        prefill, decode = self.model.threads
        lib.llama_set_n_threads(self.handle, decode, prefill)


def _reopened(file: IO[bytes]) -> bytes:
    """A path for a file that has no name."""
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    return f"/dev/fd/{file.fileno()}".encode()


def _type_number(name: str) -> int:
    return 30 if name == "bf16" else int(getattr(lib, f"GGML_TYPE_{name.upper()}"))  # the binding lacks BF16


class LlamaTokenizer:
    """A GGUF file's own tokenizer and chat template."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._vocab = lib.llama_model_get_vocab(model)
        self.bos = lib.llama_vocab_bos(self._vocab) if lib.llama_vocab_get_add_bos(self._vocab) else None
        self.eos = lib.llama_vocab_eos(self._vocab)
        self._buffer = ctypes.create_string_buffer(256)
        # SentencePiece puts a space before every text, which is no part of it.
        self._added = b" " if b"".join(map(self._piece, self.encode("a"))).startswith(b" ") else b""

    def encode(self, text: str, *, wrap: bool = False, markup: bool = False) -> list[int]:
        content = text.encode(errors="replace")
        size = len(content) + 8
        while True:  # a negative count is the size that is needed
            tokens = (lib.llama_token * size)()
            count = lib.llama_tokenize(self._vocab, content, len(content), tokens, size, wrap, markup)
            if count >= 0:
                return list(tokens[:count])
            size = -count

    def decode(self, tokens: Sequence[int]) -> str:
        """Piece by piece, as llama-server does. For many vocabularies llama_detokenize makes `a != b` `a!= b`."""
        return b"".join(map(self._piece, tokens)).removeprefix(self._added).decode(errors="replace")

    def _piece(self, token: int) -> bytes:
        while (
            size := lib.llama_token_to_piece(self._vocab, token, self._buffer, len(self._buffer), 0, False)
        ) < 0:
            self._buffer = ctypes.create_string_buffer(-size)
        return self._buffer.raw[:size]

    def ends_answer(self, token: int) -> bool:
        return bool(lib.llama_vocab_is_eog(self._vocab, token))

    def chat(self, messages: Sequence[Message], **variables: Any) -> str | None:
        return self._formatter(messages=list(messages), **variables).prompt if self._formatter else None

    @cached_property
    def _formatter(self) -> Any:
        if not (template := lib.llama_model_chat_template(self._model, None)):
            return None
        bos, eos = (
            lib.llama_vocab_get_text(self._vocab, token).decode() if token >= 0 else ""
            for token in (lib.llama_vocab_bos(self._vocab), self.eos)
        )
        return Jinja2ChatFormatter(template.decode(), eos_token=eos, bos_token=bos)


class GraphNode(ctypes.Structure):
    """`struct ggml_tensor`, as in the pinned version. The binding shows no tensor while it is computed."""

    def operation(self) -> bytes:
        return bytes(libggml.ggml_op_name(self.op))

    def values(self, dtype: Any = np.float32) -> NDArray[Any]:
        """A copy with four axes, from whichever device holds it."""
        raw = np.empty(libggml.ggml_nbytes(ctypes.byref(self)), np.uint8)
        libggml.ggml_backend_tensor_get(ctypes.byref(self), raw.ctypes.data, 0, raw.size)
        return np.ndarray(self.ne[::-1], dtype, raw, strides=self.nb[::-1])


GraphNode._fields_ = [
    ("type", ctypes.c_int),
    ("buffer", ctypes.c_void_p),
    ("ne", ctypes.c_int64 * 4),
    ("nb", ctypes.c_size_t * 4),
    ("op", ctypes.c_int),
    ("op_params", ctypes.c_int32 * 16),
    ("flags", ctypes.c_int32),
    ("src", ctypes.POINTER(GraphNode) * 10),
    ("view_src", ctypes.c_void_p),
    ("view_offs", ctypes.c_size_t),
    ("data", ctypes.c_void_p),
    ("name", ctypes.c_char * 64),
]
libggml.ggml_op_name.restype = ctypes.c_char_p
libggml.ggml_nbytes.restype = ctypes.c_size_t
libggml.ggml_backend_tensor_get.argtypes = [
    ctypes.c_void_p,
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_size_t,
]


def watcher(wanted: Callable[[GraphNode], bool], seen: Callable[[GraphNode], None]) -> Any:
    """A value for a context's `cb_eval`. Keep it for as long as the context lives."""

    def callback(address: int, asking: bool, _: object) -> bool:
        node = GraphNode.from_address(address)
        if asking:
            return wanted(node)
        seen(node)
        return True

    return lib.ggml_backend_sched_eval_callback(callback)
