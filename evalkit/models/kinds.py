"""The kinds of model. Files on disk give a kind by its name, under `task`."""

from typing import NamedTuple


class ModelKind(NamedTuple):
    name: str
    called: str  # in a sentence
    outputs: str  # what a conversion has to reproduce
    decodes: bool = False  # it writes its output token by token, and so keeps a KV cache
    classifies: bool = False  # its output is a score for each label
    slots: int = 16  # requests served at once, unless the study says
    unit: str = "token"  # of the work in a request


GENERATOR = ModelKind("generate", "a language model", "logits", decodes=True, slots=4)  # as in llama-server
EMBEDDER = ModelKind("embed", "an embedding model", "vectors")
CLASSIFIER = ModelKind("classify", "a classifier", "class scores", classifies=True)
MODEL_KINDS = {kind.name: kind for kind in (GENERATOR, EMBEDDER, CLASSIFIER)}


def model_kind(name: str | None) -> ModelKind:
    """An endpoint that does not say is taken to generate."""
    return MODEL_KINDS[name] if name else GENERATOR
