"""The memory estimate against the measured peak, also on random weights of larger models' shapes."""

import argparse
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pandas as pd
from gguf import GGMLQuantizationType as Type

import evalkit
from evalkit.stages.speed.load_profile import WORDS
from evalkit.study import build_study

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SWEPT = {"budget": "12s", "sweeps": True}
# layers, hidden, heads, KV heads, feed-forward
SHAPES = {"tinyllama-1.1b": (22, 2048, 32, 4, 5632), "mistral-7b": (32, 4096, 32, 8, 14336)}
VOCABULARY = 32000


def random_blocks(rows: int, width: int, kind: Type) -> np.ndarray:
    """Random quants under small scales, so that activations stay finite."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (1021, block_bytes), np.uint8)
    scales = blocks[:, :4] if kind == Type.Q4_K else blocks[:, -2:]
    scales.view(np.float16)[:] = (1e-5, 7.5e-5) if kind == Type.Q4_K else 1e-5
    return np.resize(blocks, (rows, width // block * block_bytes))


def write_random_model(
    file: Path, layers: int, hidden: int, heads: int, kv_heads: int, feed_forward: int
) -> None:
    """q4_k_m's mix: q6_k for the output, and for the values and the down projection of half the layers."""
    writer = gguf.GGUFWriter(file, "llama", use_temp_file=True)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_block_count(layers)
    writer.add_context_length(2048)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(feed_forward)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    pieces = sorted({f"▁{word[:end]}" for word in WORDS for end in range(len(word) + 1)})
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    tokens += [f"t{number}" for number in range(VOCABULARY - len(tokens))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * (VOCABULARY - 259)])
    kv = hidden // heads * kv_heads
    matrices = {"token_embd": (VOCABULARY, hidden, Type.Q4_K), "output": (VOCABULARY, hidden, Type.Q6_K)}
    norms = ["output_norm"]
    for layer in range(layers):
        wider = Type.Q6_K if layer % 2 else Type.Q4_K
        sizes = {"attn_q": (hidden, hidden), "attn_k": (kv, hidden), "attn_output": (hidden, hidden)}
        sizes |= {"ffn_gate": (feed_forward, hidden), "ffn_up": (feed_forward, hidden)}
        matrices |= {f"blk.{layer}.{name}": (*size, Type.Q4_K) for name, size in sizes.items()}
        matrices[f"blk.{layer}.attn_v"] = (kv, hidden, wider)
        matrices[f"blk.{layer}.ffn_down"] = (hidden, feed_forward, wider)
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
    for name, (rows, width, kind) in matrices.items():
        writer.add_tensor(f"{name}.weight", random_blocks(rows, width, kind), raw_dtype=kind)
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(hidden, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure(
    case: str, model: str, variants: list[str], tokens: int, speed: dict[str, object]
) -> pd.DataFrame:
    content = {
        "model": model,
        "variants": variants,
        "reference": variants[0],
        "speed": {"sweeps": False} | speed,
    }
    workload = {"bulk": {"items": 1000, "deadline": "1h"}, "input_tokens": tokens, "output_tokens": 4}
    with tempfile.TemporaryDirectory() as folder:
        stage = evalkit.open_stage("speed", build_study(content | {"workload": workload}), folder)
        plan = stage.plan().set_index("variant")
        stage.measure()
        peaks = stage.summarize().query("metric == 'peak_memory_bytes'").set_index("variant")["value"]
    estimate = plan[["weights_bytes", "kv_cache_bytes", "workspace_bytes", "mapped_bytes"]].sum(axis=1)
    columns = {"estimate_mb": estimate / 1e6, "peak_mb": peaks / 1e6, "error": estimate / peaks - 1}
    return plan[["slots", "context"]].assign(case=case, **columns).reset_index()


def main() -> None:
    cases = {
        "smol-llama": (SMOL, ["f16", "q8_0", "q4_0"], 128, {"budget": "4s"}),
        "smol-long": (SMOL, ["q4_k_m"], 700, {"budget": "20s", "context": 4096, "slots": 8}),
        "smol-torch": (SMOL, ["fp32", "bf16", "int8", "nf4"], 128, {"budget": "20s"}),
        "minilm": ("sentence-transformers/all-MiniLM-L6-v2", ["fp32", "q8_0"], 200, SWEPT),
        "distilbert": (DISTILBERT, ["fp32", "q8_0"], 48, SWEPT),
        "tinyllama-1.1b": ("", ["q4_k_m"], 128, {"budget": "25s", "context": 2048}),
        "mistral-7b": ("", ["q4_k_m"], 64, {"budget": "60s", "context": 2048}),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {', '.join(cases)}")
    tables = []
    for case in parser.parse_args().cases or cases:
        model, *rest = cases[case]
        with tempfile.TemporaryDirectory() as folder:
            if not model:
                write_random_model(file := Path(folder, f"{case}.gguf"), *SHAPES[case])
            tables.append(measure(case, model or str(file), *rest))
    table = pd.concat(tables).set_index(["case", "variant"])
    print(table.round({"estimate_mb": 0, "peak_mb": 0, "error": 3}))
    raise SystemExit(int(not (table["error"].abs() <= 0.15).all()))


if __name__ == "__main__":
    main()
