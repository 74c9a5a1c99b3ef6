"""An embedding model or classifier on transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from evalkit.core import scheduler
from evalkit.models.checkpoint import read_json
from evalkit.runtimes.build import Build
from evalkit.runtimes.encoder import Encoder
from evalkit.runtimes.protocols import Floats
from evalkit.runtimes.torch.loading import facts, load_model
from evalkit.runtimes.torch.tokenizer import TorchTokenizer


def _dense_layer(folder: Path) -> Any:
    config = read_json(folder / "config.json")
    linear = torch.nn.Linear(config["in_features"], config["out_features"], config["bias"])
    safe = folder / "model.safetensors"
    weights = (
        load_file(safe) if safe.exists() else torch.load(folder / "pytorch_model.bin", weights_only=True)
    )
    linear.load_state_dict({name.removeprefix("linear."): value for name, value in weights.items()})
    return torch.nn.Sequential(linear, getattr(torch.nn, config["activation_function"].rpartition(".")[2])())


class TorchEncoder(Encoder):
    policy = scheduler.PADDED

    def __init__(self, build: Build, threads: int) -> None:
        super().__init__(build)
        self._model = load_model(build, threads)
        self.tokenizer = TorchTokenizer(Path(build.path), build.trust_remote_code)
        layers = [_dense_layer(Path(build.path) / folder) for folder in self.settings.dense]
        self._dense = torch.nn.Sequential(*layers).to(self._model.device)
        if getattr(self._model.config, "pad_token_id", None) is None:  # a decoder's head finds its row by it
            self._model.config.pad_token_id = self.tokenizer.eos

    def forward(self, inputs: Sequence[Sequence[int]]) -> Floats:
        device, longest = self._model.device, max(map(len, inputs))
        padding = [self._model.config.pad_token_id] * longest
        ids = torch.tensor([[*tokens, *padding][:longest] for tokens in inputs], device=device)
        lengths = torch.tensor([len(tokens) for tokens in inputs], device=device)
        mask = torch.arange(longest, device=device) < lengths[:, None]
        output = self._model(input_ids=ids, attention_mask=mask.long())
        if self.build.task == "classify":
            return np.asarray(output.logits.float().cpu().numpy())
        states = output.last_hidden_state.float()
        match self.settings.pooling:
            case "cls":
                pooled = states[:, 0]
            case "lasttoken":
                pooled = states[torch.arange(len(inputs)), lengths - 1]
            case "max":
                pooled = states.masked_fill(~mask[..., None], -torch.inf).amax(dim=1)
            case _:
                pooled = (states * mask[..., None]).sum(dim=1) / lengths[:, None]
        return np.asarray(self._dense(pooled).cpu().numpy())

    def set_threads(self, prefill: int, decode: int) -> None:
        torch.set_num_threads(prefill)

    def facts(self) -> dict[str, Any]:
        return facts(self._model)
