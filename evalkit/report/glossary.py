"""Our words, for a reader who meets them for the first time."""

import re

from evalkit.study.variants import Variant

REPLICA = "A replica is one running copy of the model."
METRICS = {
    "perplexity": "Perplexity is how surprised a model is by a text: lower is better.",
    "bits_per_byte": "Bits per byte is how surprised a model is by a text, whatever its tokens: lower is better.",
    "kl_divergence": "KL divergence is how far its token probabilities are from the reference's: 0 is the same.",
    "cosine_to_reference": "The cosine says how close its vectors are to the reference's: 1 is the same.",
    "top1_agreement": "Top-1 agreement is how often its first choice is the reference's: 1 is always.",
    "flip_rate": "The flip rate is how often an answer turns from right to wrong, or back.",
}
METRICS["kl_divergence_p99"] = METRICS["kl_divergence"]


def precision(variant: Variant | None, measured: str) -> str:
    """`measured` is the precision in variants.csv, which a ready-made file has too. An endpoint has none."""
    name = measured or (variant and variant.precision) or ""
    if not (variant and (bits := re.search(r"\d+", name))):
        return ""
    kept = f"{'about ' if int(bits[0]) < 16 else ''}{bits[0]} bit{'' if bits[0] == '1' else 's'}"
    what = "is a precision" if variant.name == name else f"has the precision {name}"
    trade = "Fewer bits make it smaller, and less exact."
    return f"{variant.name} {what}: the model's numbers are kept in {kept} each. {trade}"
