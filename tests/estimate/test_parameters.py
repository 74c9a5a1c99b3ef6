import pytest
from pytest import approx

from evalkit.models.source import describe_config

FAMILIES = ["llama", "mistral", "qwen3", "gemma2", "phi3", "gpt2", "gpt_neox", "bert"]
WITH_EXPERTS = ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "deepseek_v3", "gpt_oss"]


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, *WITH_EXPERTS])
def test_a_config_gives_as_many_weights_as_transformers_builds(family, tmp_path):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(family)
    with torch.device("meta"):
        kind = transformers.AutoModel if family == "bert" else transformers.AutoModelForCausalLM
        model = kind.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(tmp_path)
    shape, sizes = (
        describe_config(str(tmp_path))[0],
        {name: each.numel() for name, each in model.named_parameters()},
    )
    assert shape.parameters == approx(sum(sizes.values()), rel=0.015)
    assert shape.expert_parameters == approx(
        sum(n for name, n in sizes.items() if ".experts." in name), rel=0.015
    )
