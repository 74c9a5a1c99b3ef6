"""llama.cpp, through the low-level batch API of llama-cpp-python. It runs GGUF files."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalkit.core import host, scheduler
from evalkit.core.errors import InputError
from evalkit.core.files import file_sha256
from evalkit.models.kinds import CLASSIFIER, EMBEDDER, GENERATOR, ModelKind
from evalkit.models.shape import Shape
from evalkit.runtimes.llamacpp import converter, server
from evalkit.runtimes.llamacpp.importance import read_importance
from evalkit.runtimes.protocols import Tokenizer
from evalkit.runtimes.runtime import Artifact, Build, ConversionCheck, LoadedModel, MemoryEstimate, Runtime
from evalkit.runtimes.torch import TRANSFORMERS

if TYPE_CHECKING:
    from evalkit.core.progress import Report
    from evalkit.models.source import Source
    from evalkit.study import Study, Variant

GGUF_BITS = {
    "f32": 32.0, "f16": 16.0, "bf16": 16.0, "q8_0": 8.5, "q6_k": 6.6, "q5_1": 6.1, "q5_0": 5.6,
    "q5_k_m": 5.7, "q5_k_s": 5.6, "q4_1": 5.1, "q4_0": 4.6, "q4_k_m": 4.9, "q4_k_s": 4.7, "iq4_nl": 4.7,
    "iq4_xs": 4.5, "q3_k_l": 4.3, "q3_k_m": 4.0, "q3_k_s": 3.6, "iq3_m": 3.8, "iq3_s": 3.7, "iq3_xs": 3.5,
    "iq3_xxs": 3.3, "q2_k": 3.2, "q2_k_s": 3.0, "iq2_m": 2.9, "iq2_s": 2.7, "iq2_xs": 2.6, "iq2_xxs": 2.4,
    "iq1_m": 2.2, "iq1_s": 2.0, "tq2_0": 2.8, "tq1_0": 2.4, "mxfp4_moe": 8.5, "q1_0": 1.8,
    "q2_0": 2.8,
}  # fmt: skip
_NEEDS_IMATRIX = {"iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs", "q2_k_s"}
_SYNONYMS = {"fp32": "f32", "fp16": "f16"}
_KV_BITS = {"f32": 32, "f16": 16, "bf16": 16, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5}
_BYTES_PER_VOCABULARY_ENTRY = 300
# The CPU's flags that matter most for speed, and llama.cpp's names for them.
_BUILD_NAMES = {"avx2": "AVX2", "fma": "FMA", "f16c": "F16C", "avx512f": "AVX512", "asimddp": "DOTPROD",
                "i8mm": "MATMUL_INT8"}  # fmt: skip


class LlamaCpp(Runtime):
    name = "llama.cpp"
    precisions, synonyms = GGUF_BITS, _SYNONYMS
    keys = ("kv_cache", "imatrix", "calibration", "tensors", "gpu_layers", "gpus_per_replica")
    keys_refusal = "applies only to GGUF types, which run on llama.cpp"
    suffixes = (".gguf",)
    kinds = (GENERATOR, EMBEDDER, CLASSIFIER)
    converts_to = "GGUF"
    packages = ("llama-cpp-python",)
    threads_by_phase = True
    projects_to_gpus = True
    caches_prompts = True
    server_command = staticmethod(server.command)
    serving_notes = staticmethod(server.notes)

    def check(self, variant: Variant, source: Source | None, study: Study) -> None:
        where = f"variants: '{variant.name}'"
        ready_made = source and source.header and source.header.precision == variant.precision
        if variant.precision in _NEEDS_IMATRIX and not (variant.imatrix or variant.calibration or ready_made):
            raise InputError(
                f"{where} needs an importance matrix. Give it a 'calibration' text or an 'imatrix'."
            )
        if variant.tensors and GGUF_BITS.get(variant.precision or "", 16) >= 16:
            raise InputError(
                f"{where} has 'tensors', which llama.cpp applies only when it quantizes. Give it a 'precision' of "
                "q8_0 or less, and name the tensors that are to stay wider."
            )
        if variant.imatrix:
            read_importance(Path(variant.imatrix))
        if variant.gpu_layers and variant.device == "cpu":
            raise InputError(
                f"{where} has 'gpu_layers', but its device is cpu. Set 'device' to cuda or metal."
            )
        if variant.gpus_per_replica > 1 and variant.device != "cuda":
            raise InputError(f"{where} has 'gpus_per_replica', which needs device: cuda.")
        converter.local_source(study.llama_cpp_source)

    def calibrates(self, variant: Variant, source: Source) -> bool:
        return bool(variant.calibration and not variant.calibration_file)

    def worth_trying(self, kind: ModelKind, device: str) -> Sequence[str]:
        return ("q8_0", "q4_0", "q4_k_m", "f16", "q5_k_m", "q6_k") if kind.decodes else ("q8_0", "q4_0")

    def weights_bytes(self, shape: Shape, precision: str) -> int:
        bits = GGUF_BITS[precision]
        if shape.hidden % 256 and bits < 8 and not precision.endswith(("_0", "_1")):
            bits = max(bits * 1.26, 5.1)  # rows that the 256-wide blocks do not divide take a wider type
        return round(shape.parameters * bits / 8)

    def downloads(self, sources: Sequence[Source], study: Study) -> dict[str, int]:
        if all(source.header for source in sources) or not converter.needs_download(study.llama_cpp_source):
            return {}
        return {"llama-cpp-python's source, for its converter": converter.ARCHIVE_BYTES}

    def built_bytes(self, variants: Sequence[tuple[Variant, Source]]) -> int:
        """Each checkpoint in f16, and each variant that is not the file which it is made from."""
        checkpoints = {source.name: source.shape for _, source in variants if not source.header}
        return sum(self.weights_bytes(shape, "f16") for shape in checkpoints.values()) + sum(
            self.size_bytes(variant, source)
            for variant, source in variants
            if variant.precision not in (None, source.header.precision if source.header else "f16")
        )

    def memory(
        self,
        shape: Shape,
        *,
        precision: str,
        context: int,
        slots: int,
        kv_cache: str = "f16",
        weights_bytes: int | None = None,
    ) -> MemoryEstimate:
        """An encoder takes each input whole, and attends over all that one step holds."""
        decodes = shape.kind.decodes
        tokens = min(context * slots, server.MICRO_BATCH if decodes else max(server.MICRO_BATCH, context))
        activations = shape.activation_bytes(tokens) + (0 if decodes else 4 * shape.heads * tokens**2)
        fixed = self.process_bytes + shape.vocabulary * (_BYTES_PER_VOCABULARY_ENTRY + 4 * slots)
        window_tokens = 256 * math.ceil((shape.window * slots + server.MICRO_BATCH) / 256)
        kv_bytes = shape.kv_cache_bytes(context * slots, _KV_BITS[kv_cache], window_tokens)
        return MemoryEstimate(
            weights_bytes or self.weights_bytes(shape, precision),
            kv_bytes + shape.state_bytes(slots),
            round(fixed + activations) + shape.state_bytes(1),  # choices are scored on a copy of a state
        )

    def installed(self, precision: str) -> list[str | None]:
        return list(_library_hashes())

    def parts(self, file: Path) -> list[Path]:
        from evalkit.models.gguf_file import shards

        return shards(file)

    def sha256(self, file: Path) -> str:
        from evalkit.models.gguf_file import gguf_sha256

        return gguf_sha256(file)

    def convert(self, source: Source, study: Study) -> Path:
        from evalkit.runtimes.llamacpp import ggufs

        return ggufs.converted(source, study)

    def check_settings(self, original: Path, converted: Path) -> list[ConversionCheck]:
        from evalkit.runtimes.llamacpp import ggufs

        return ggufs.check_rope(original, converted)

    def build(self, variant: Variant, source: Source, study: Study, report: Report) -> Artifact:
        from evalkit.runtimes.llamacpp import ggufs

        return ggufs.build(self, variant, source, study, report)

    def model_class(self, kind: ModelKind) -> Callable[[Build, int], LoadedModel]:
        from evalkit.runtimes.llamacpp.models import LlamaEncoder, LlamaLanguageModel

        return LlamaLanguageModel if kind.decodes else LlamaEncoder

    def tokenizer(self, path: Path, trust_remote_code: bool) -> Tokenizer:
        if not path.is_file():  # the checkpoint that a GGUF is converted from
            return TRANSFORMERS.tokenizer(path, trust_remote_code)
        from evalkit.runtimes.llamacpp.native import LlamaTokenizer, load_vocabulary

        return LlamaTokenizer(load_vocabulary(path))

    def policy(self, kind: ModelKind) -> int:
        return scheduler.CONTINUOUS if kind.decodes else scheduler.PACKED

    def timing_warnings(self, facts: Mapping[str, Any]) -> Iterator[str]:
        cpu_has, build_has = host.cpu()["instruction_sets"], facts["build_features"]
        if unused := [
            name for flag, name in _BUILD_NAMES.items() if flag in cpu_has and name not in build_has
        ]:
            yield (
                f"This llama.cpp was built without the CPU's {', '.join(unused)}, and may be far slower. "
                "Reinstall llama-cpp-python from source on this machine."
            )


@cache
def _library_hashes() -> list[str]:
    """One version is compiled differently on each machine, so its number does not say enough."""
    spec = importlib.util.find_spec("llama_cpp")
    libraries = (Path(str(spec and spec.origin)).parent / "lib").glob("lib*")
    return sorted({file_sha256(library.resolve()) for library in libraries})


LLAMA_CPP = LlamaCpp()
