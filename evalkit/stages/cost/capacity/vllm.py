"""vLLM on GPUs that were not run on: its memory, and its steps under tensor parallelism."""

import math
from dataclasses import dataclass

import numpy as np

from evalkit.core.findings import Finding
from evalkit.models.shape import Shape
from evalkit.stages.cost.capacity.calibration import calibration
from evalkit.stages.cost.capacity.engines import ContextLimit, Floats, Service
from evalkit.stages.cost.capacity.gpus import Gpu
from evalkit.stages.cost.capacity.step_costs import StepCosts, attention_flops, unusual_model, widening
from evalkit.stages.cost.wording import estimates as say

BITS = {"bf16": 16, "fp16": 16, "fp8": 8, "int4": 4.25, "fp4": 4.5}  # with their scales
USABLE_MEMORY = 0.9  # --gpu-memory-utilization
MOST_SLOTS, TABULATED_SLOTS = 256, 1024  # the defaults of --max-num-seqs on small GPUs, and on large ones
_OWN_BYTES = 1.5 * 2**30  # on each GPU, for CUDA's context, graphs and NCCL
_LONGEST_CALIBRATED = 16_000  # tokens
# Judgements.
_PCIE_LATENCY = 3  # times that of NVLink
_WIDER = 1.2

TERMS = ("weights", "layer", "all_reduce", "matmul", "activations", "answer", "attention", "kv_cache")


def _terms(**given: float) -> Floats:
    return np.array([given.get(term, 0.0) for term in TERMS])


@dataclass(frozen=True)
class VllmReplica:
    shape: Shape
    precision: str
    gpu: Gpu
    gpus: int

    @property
    def runs(self) -> bool:
        return self.gpu.capability >= {"fp16": 7.0, "int4": 7.5}.get(self.precision, 8.0)

    @property
    def speed_up(self) -> int:
        """Of its matrix products. Without tensor cores for the type, weights are widened to 16 bits."""
        least, times = {"fp8": (8.9, 2), "fp4": (10, 4)}.get(self.precision, (0, 1))
        return times if self.gpu.capability >= least else 1

    @property
    def kv_bits(self) -> int:
        return 8 if self.speed_up > 1 else 16

    @property
    def step_tokens(self) -> int:
        """The default of --max-num-batched-tokens."""
        return 8192 if self.gpu.memory_gib >= 70 and self.gpu.capability >= 9 else 2048

    @property
    def weights_bytes(self) -> float:
        """The embeddings and the output layer stay in 16 bits."""
        wide = min(2 * self.shape.vocabulary * self.shape.hidden, self.shape.parameters / 2)
        return 2 * wide + (self.shape.parameters - wide) * BITS[self.precision] / 8

    @property
    def room_bytes(self) -> float:
        return USABLE_MEMORY * self.gpu.memory_gib * 2**30 * self.gpus

    @property
    def fixed_bytes(self) -> float:
        return self.weights_bytes + self.gpus * _OWN_BYTES + self.shape.activation_bytes(self.step_tokens, 2)

    def cache_bytes(self, tokens: int) -> float:
        """Of one request. With more GPUs than KV heads, several hold each head, and all hold a latent cache."""
        shape = self.shape
        latent = (shape.kv_values or 0) % (2 * shape.kv_heads * shape.head_dim) and not shape.window
        copies = self.gpus if latent else max(self.gpus / shape.kv_heads, 1)
        return copies * shape.kv_cache_bytes(tokens, self.kv_bits, shape.window) + shape.state_bytes(1)

    def step_terms(self, tokens: float) -> Floats:
        """Of TERMS, what a step costs apart from the work on each of its tokens."""
        shape = self.shape
        unread = (shape.parameters - shape.parameters_read(tokens)) * BITS[self.precision] / 8
        hops = math.log2(self.gpus) * (1 if self.gpu.has_nvlink else _PCIE_LATENCY)
        read_s = (self.weights_bytes - unread) / (self.gpus * self._bytes_per_s)
        return _terms(weights=read_s, layer=shape.layers, all_reduce=shape.layers * hops)

    def token_terms(self, tokens: int) -> tuple[Floats, Floats, Floats, Floats]:
        """The rest of `StepCosts`, for requests of so many `tokens`."""
        shape, gpus = self.shape, self.gpus
        flops = gpus * self.gpu.tflops * 1e12 / (2 if self.gpu.is_geforce else 1)
        state_bytes = 2 * shape.layers * shape.hidden
        token = _terms(
            matmul=2 * shape.parameters_read(1) / (flops * self.speed_up),
            activations=state_bytes / self._bytes_per_s,
            # Two rings a layer. NVLink takes too little time for this to be fitted apart from other bytes.
            weights=4 * state_bytes * (gpus - 1) / gpus / (self.gpu.link_gb_per_s * 1e9),
        )
        return (
            token,
            token + _terms(answer=1),
            _terms(attention=attention_flops(shape) / flops),
            _terms(kv_cache=self.cache_bytes(tokens) / tokens / (gpus * self._bytes_per_s)),
        )

    @property
    def _bytes_per_s(self) -> float:
        return self.gpu.bandwidth_gb_per_s * 1e9

    def _unusual(self, tokens: int) -> dict[Finding, float]:
        widened = BITS[self.precision] < 16 and self.speed_up == 1
        applying = {
            say.other_gpu(self.gpu.name): self.gpu.name not in calibration("vllm").by_gpu,
            say.widened(self.precision): widened,
            say.no_nvlink(self.gpu.name): self.gpus > 1 and not self.gpu.has_nvlink,
            say.other_length(tokens): tokens > _LONGEST_CALIBRATED,
        }
        return unusual_model(self.shape) | {why: _WIDER for why, applies in applying.items() if applies}

    def service(self, context: ContextLimit, slots: int, tokens: int, step_tokens: int | None) -> Service:
        fit, unusual = calibration("vllm"), self._unusual(tokens)
        costs = StepCosts(
            lambda count: float(self.step_terms(count) @ fit.weights),
            *(float(terms @ fit.weights) for terms in self.token_terms(tokens)),
        )
        engine = costs.engine(context, slots, step_tokens or self.step_tokens)
        likely, slow, fast = map(engine.slowed, fit.factors(self.gpu.name, widening(unusual)))
        return Service(likely, slow, fast, "estimated", notes=(say.outside(list(unusual)),) * bool(unusual))
