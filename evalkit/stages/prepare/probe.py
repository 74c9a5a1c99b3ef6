"""Workers' tasks: what one runtime makes of a few fixed texts, to hold against the other's."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

from evalkit.core import host
from evalkit.runtimes.build import Build, load, load_tokenizer
from evalkit.runtimes.encoder import Encoder
from evalkit.runtimes.protocols import Floats
from evalkit.runtimes.tokens import prompt_tokens

PLAIN = "plain English"
CHAT = "the chat template"
TEXTS = {
    PLAIN: "The parcel arrived two days late, but the driver was kind and nothing inside had broken.",
    "runs of spaces": "a  b   c\tindented\n\n\n    code ",
    "a leading space": " hello world",
    "numbers": "Pay 1234567.89 by 2031-04-05, or 3,000 + 7%.",
    "punctuation": "It's \"fine\"... isn't it?! We'll see (maybe) -- I'M SURE.",
    "accents": "Zoë's naïve café in São Paulo, straße",
    "other scripts": "Привет, мир. 你好，世界。 नमस्ते दुनिया مرحبا",
    "emoji": "ship it 🚀👩‍💻",
    "code": "def f(x):\r\n    return x**2  # <b>&amp;</b>",
}
_CONVERSATION = [{"role": "user", "content": "Where is my parcel?"}]
_SENTENCES = [
    TEXTS[PLAIN],
    "Terrible.",
    "I loved every minute of it!",
    "It works, more or less, on a good day.",
]
_PROBE_TOKENS, _COMPARED = 320, 48  # long enough for wrong position settings to show


class Probe(NamedTuple):
    tokens: dict[str, list[int]]  # by the name of the text
    inputs: list[list[int]]
    outputs: Floats | None


def probe(build: Build, run_model: bool, inputs: list[list[int]] | None = None) -> Probe:
    """Give the other runtime's `inputs`, so that a tokenizer's fault is not counted twice."""
    model = load(build, host.default_threads()) if run_model else None
    tokenizer = model.tokenizer if model else load_tokenizer(Path(build.path), build.trust_remote_code)
    tokens = {name: tokenizer.encode(text, wrap=True) for name, text in TEXTS.items()}
    if build.task == "generate":
        tokens[CHAT] = prompt_tokens(tokenizer, _CONVERSATION)
    if model is None:
        return Probe(tokens, [], None)
    long_text = " ".join(topics["execmodel"].split()[:_PROBE_TOKENS])
    if isinstance(model, Encoder):
        inputs = inputs or [model.tokenize(text) for text in [*_SENTENCES, long_text]]
        return Probe(tokens, inputs, np.concatenate([model.forward([one]) for one in inputs]))
    inputs = inputs or [model.tokenize(long_text)[: min(_PROBE_TOKENS, build.context)]]
    blocks = model.logits(inputs[0], max(0, len(inputs[0]) - _COMPARED))
    return Probe(tokens, inputs, np.concatenate([block.values.copy() for block in blocks]))
