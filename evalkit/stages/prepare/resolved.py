"""A study with nothing left open, and what its variants will need."""

from dataclasses import dataclass

from evalkit.models.kinds import ModelKind, model_kind
from evalkit.models.source import Source
from evalkit.runtimes.endpoint import same_model
from evalkit.runtimes.runtime import Runtime, TokenizerFile, room_bytes, runtime_of
from evalkit.study import Study, Variant


@dataclass(frozen=True)
class ResolvedStudy:
    study: Study  # with reference, variants, sets, gates and workload all given
    sources: dict[str, Source]  # by variant; endpoints have none
    defaults: list[str]  # in words, for the report

    def kind(self, variant: Variant) -> ModelKind:
        source = self.sources.get(variant.name)
        return source.shape.kind if source else model_kind(variant.task)

    def prefixes(self, variant: Variant) -> dict[str, str]:
        """By role: the model's own, or those of the variant that a server runs, under those that the study sets."""
        source, command = self.sources.get(variant.name), " ".join(variant.launch or ())
        launched = next((name for name in self.sources if f"{{{name}}}" in command), None)
        if twin := same_model(variant, self.study) or launched:
            return self.prefixes(self.study.variant(twin)) | variant.prefixes
        return (source.encoder.prompts if source and source.encoder else {}) | variant.prefixes

    def tokenizer(self, variant: Variant) -> TokenizerFile:
        """That of its source. A GGUF is fetched for it, unless it is `at_hand`."""
        source, trust = self.sources[variant.name], self.study.trust_remote_code
        path, most_tokens = source.tokenizer_path(), source.encoder.max_tokens if source.encoder else 0
        return TokenizerFile(runtime_of(variant), path, source.tokenizer_sha256(), trust, most_tokens)

    def downloads(self) -> dict[str, int | None]:
        """In bytes, what is still to be fetched: 0 where it is cached, and None where the Hub does not say."""
        sizes = {source.name: source.download_bytes for source in self.sources.values()}
        for runtime, variants in self.by_runtime().items():
            sizes |= runtime.downloads([source for _, source in variants], self.study)
        return sizes

    def built_bytes(self) -> int:
        """At most: some of it may be in the cache already."""
        return sum(runtime.built_bytes(variants) for runtime, variants in self.by_runtime().items())

    def by_runtime(self) -> dict[Runtime, list[tuple[Variant, Source]]]:
        """The variants that are built here."""
        found: dict[Runtime, list[tuple[Variant, Source]]] = {}
        for variant in self.study.variants:
            if source := self.sources.get(variant.name):
                found.setdefault(runtime_of(variant), []).append((variant, source))
        return found


def scoring_bytes(variant: Variant, source: Source) -> int:
    """The memory to score it. Serving, with its slots, takes more and is checked apart."""
    runtime, precision = runtime_of(variant), variant.precision or ""
    weights_bytes = runtime.size_bytes(variant, source)
    context = 1024 if source.shape.kind.counts_tokens else source.shape.kind.slots
    return runtime.memory(
        source.shape, precision=precision, context=context, slots=1, weights_bytes=weights_bytes
    ).total_bytes


def fits(variant: Variant, source: Source) -> bool:
    return scoring_bytes(variant, source) <= room_bytes(variant.device, variant.gpus_per_replica)
