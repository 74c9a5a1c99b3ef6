"""Which of a file's labels each of a classifier's outputs stands for."""

from evalkit.core.errors import InputError
from evalkit.inputs.items import ReferenceSet


def _folded(word: str) -> str:
    return " ".join(word.casefold().replace("_", " ").split())


def match_labels(data: ReferenceSet, classes: list[str]) -> list[str]:
    """By name where all names match; else by position, where the labels count from 0."""
    outputs = {_folded(name): index for index, name in enumerate(classes)}
    by_name = {
        label: outputs.get(_folded(words), outputs.get(_folded(label)))
        for label, words in data.labels.items()
    }
    positions = {str(index): index for index in range(len(classes))}
    by_position = {
        label: positions.get(label) for label in data.labels if "0" in data.labels or len(classes) == 2
    }
    for matched in (by_name, by_position):
        if len(matched) == len(data.labels) == len(set(matched.values()) - {None}):
            own = {index: label for label, index in matched.items()}
            return [own.get(index, name) for index, name in enumerate(classes)]
    stray = next((label for label, index in by_name.items() if index is None), next(iter(data.labels)))
    raise InputError(
        f"{data.spec.path}: the label '{stray}' is not one of the model's classes ({', '.join(classes[:12])}). "
        f"Map it in set '{data.spec.name}', as in labels: {{'{stray}': {classes[0]}}}."
    )
