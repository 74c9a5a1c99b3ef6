import json

import pytest

import evalkit

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
}
CONFIGS = {
    "8b": LLAMA_8B,
    "70b": LLAMA_8B
    | {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64},
    "30b-a3b": LLAMA_8B
    | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151936}
    | {"num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128}
    | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
SPARK = {
    "name": "spark",
    "gpu": "GB10",
    "gpu_memory": "119GiB",
    "memory_bandwidth": "273GB/s",
    "tflops": 100,
}
CHAT = {"rate": "2/s", "input_tokens": 1000, "output_tokens": 200}


@pytest.fixture
def estimated(tmp_path, no_pictures):
    """The run, and its rows of cost.csv by offer."""

    def estimate(size, *offers, **keys):
        (folder := tmp_path / size).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(CONFIGS[size]))
        study = {"model": str(folder), "workload": CHAT, "offers": list(offers)} | keys
        run = evalkit.estimate(study, tmp_path / "estimate")
        return run, {row.candidate.rpartition("@")[2]: row for row in run.table("cost").itertuples()}

    return estimate


def h100(name="h100", gpus=1, **keys):
    return {"name": name, "gpu": "H100 SXM", "gpus": gpus, "price": f"{3 * gpus}/hour"} | keys
