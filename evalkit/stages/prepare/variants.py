"""Giving each variant its model, file and device, and choosing the variants that a study does not name."""

import re
from functools import cache
from importlib.util import find_spec
from typing import Any

from evalkit.core import gguf_names
from evalkit.core.errors import InputError
from evalkit.models.source import Source, describe, gguf_choices, gguf_named
from evalkit.runtimes.llamacpp import GGUF_BITS, LLAMA_CPP
from evalkit.runtimes.runtime import runtime_named, runtime_of
from evalkit.runtimes.torch import TRANSFORMERS
from evalkit.stages.prepare.resolved import fits
from evalkit.study import Study, Variant
from evalkit.study.variants import reader_of

DEFAULT_VARIANTS: tuple[str, ...] = ("q8_0", "q4_k_m", "onnx-int8")  # those that are installed, and suit it
WITHOUT_GGUF = ("onnx-fp32", "onnx-int8")
REFERENCES = ("fp32", "f16", "q8_0", "q6_k", "q5_k_m", "q4_k_m")  # most precise first


def _bits(label: str) -> float:
    """Of a publisher's own mix, a little more than its name says."""
    digits = re.search(r"\d", label)
    return (
        GGUF_BITS.get(label)
        or GGUF_BITS.get(label.removeprefix("ud-"))
        or int(digits[0] if digits else 0) + 0.95
    )


def _on_llama_cpp(precision: str) -> dict[str, str]:
    """By itself, bf16 would run on transformers."""
    return {"precision": precision, "runtime": LLAMA_CPP.name}


def _misfit(variant: Variant, source: Source) -> str:
    """Why the variant's runtime cannot run this model, if it cannot."""
    runtime, kind = runtime_of(variant), source.shape.kind
    subject = f"'{variant.name}' runs on {runtime.label or runtime.name}"
    if kind not in runtime.kinds if runtime.kinds else kind.tabular:
        suited = "native or onnx-fp32" if kind.tabular else "q8_0" if kind.decodes else "fp32 or onnx-int8"
        return f"{subject}, where evalkit cannot run {kind.called} such as {source.name}. Try {suited}."
    if variant.prompt_cache and (why := runtime.no_prompt_cache(source.shape)):
        return f"'{variant.name}' cannot have 'prompt_cache' with {source.name}, since {why}. Remove it."
    if source.exported and not runtime.reads(".onnx"):
        return f"{subject}, which needs the original model and not {source.name}. Give that as its 'model'."
    return ""


def describe_model(model: str, study: Study) -> Source:
    """A ready-made file is described by the runtime that reads it."""
    if not (reader := reader_of(model)):
        return describe(model, study.trust_remote_code)
    own = study.model
    return runtime_named(reader.name).describe(
        model, study, lambda: describe_model(own, study) if own and own != model else None
    )


class VariantResolver:
    """`defaults` collects what it chose, in words."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.defaults: list[str] = []
        self.choices = cache(lambda model: [] if reader_of(model) else gguf_choices(model))
        self.describe = cache(lambda model: describe_model(model, study))

    def source(self, variant: Variant) -> Source:
        return (
            self.describe(variant.model) if variant.takes_model else runtime_of(variant).own_source(variant)
        )

    def placed(self, variant: Variant) -> Variant:
        """The variant with its own model and device. In a repository of ready-made files, its file."""
        if variant.remote:
            return variant
        entry = {"model": self.study.model, "device": self.study.device, **variant.dump()}
        if not variant.takes_model:
            return Variant.model_validate(entry | {"model": self.source(variant).name})
        entry = self.with_file(variant, entry)
        if (gpus := self.study.machine.gpus_per_replica or 1) > 1 and entry["device"] == "cuda":
            entry = ({"gpus_per_replica": gpus} if entry["runtime"] == LLAMA_CPP.name else {}) | entry
        variant, source = Variant.model_validate(entry), self.describe(entry["model"])
        if source.shape.encoder_layers and variant.runtime != TRANSFORMERS.name:
            raise InputError(
                f"variants: '{variant.name}' runs on {variant.runtime}, and {source.name} is an encoder-decoder, "
                f"which is measured only on transformers. Choose from {', '.join(TRANSFORMERS.precisions)}."
            )
        header = source.header
        if misfit := _misfit(variant, source):
            raise InputError(f"variants: {misfit}")
        if header and not runtime_of(variant).reads(".gguf"):
            raise InputError(
                f"variants: '{variant.name}' runs on {variant.runtime}, which needs the original checkpoint and not "
                f"{entry['model']}. Choose a GGUF type, such as f16 or q8_0."
            )
        guided = (
            "importance matrix" if variant.imatrix or variant.calibration else variant.tensors and "tensors"
        )
        if header and variant.precision in (None, header.precision) and guided:
            raise InputError(
                f"variants: {entry['model']} is {header.precision} already, so nothing would be quantized with the "
                f"{guided} of '{variant.name}'. Give it a more precise file as its 'model'."
            )
        if header and GGUF_BITS.get(variant.precision or "", 0) > GGUF_BITS.get(header.precision, 32):
            raise InputError(
                f"variants: '{variant.name}' is more precise than {entry['model']}, which is {header.precision}. "
                "Lost precision does not come back: give a more precise file or the original checkpoint."
            )
        return Variant.model_validate(entry)

    def with_file(self, variant: Variant, entry: dict[str, Any]) -> dict[str, Any]:
        """A ready-made file that is picked by its name runs as it is, whatever its header calls it."""
        model, wanted = entry["model"], variant.precision or ""
        files = self.choices(model)
        source = self.describe(gguf_named(model, files, wanted, "variants") if files else model)
        entry, header = entry | {"model": source.name}, source.header
        as_gguf = LLAMA_CPP.synonyms.get(wanted, wanted)
        if variant.runtime == TRANSFORMERS.name and header and as_gguf == header.precision:
            self.defaults.append(f"{variant.name} runs on llama.cpp, since its model is a GGUF file")
            return entry | _on_llama_cpp(as_gguf)
        if variant.runtime != LLAMA_CPP.name or not wanted:
            return entry
        mix = wanted not in GGUF_BITS
        if header and (files or (mix and gguf_names.label(source.name) == wanted)):
            as_it_is = mix or wanted != header.precision
            return {key: value for key, value in entry.items() if not (as_it_is and key == "precision")}
        if mix:
            raise InputError(
                f"variants: {wanted} is a publisher's own mix, which cannot be made from {model}. Give it the "
                f"GGUF repository that has it, as in {{model: owner/name-GGUF:{wanted.upper()}}}."
            )
        return entry

    def default_reference(self, variants: list[Variant]) -> Variant:
        local = [variant for variant in variants if variant.takes_model]
        model = self.study.model or (local[0].model if local else None)
        if model is None:
            return variants[0]
        if files := self.choices(model):
            labels = sorted(
                set(filter(None, map(gguf_names.label, files))), key=lambda each: (-_bits(each), each)
            )
            known = [each for each in labels if each in GGUF_BITS or re.fullmatch(gguf_names.MIX, each)]
            candidates = [_on_llama_cpp(each) for each in known] or [{"model": f"{model}/{files[0]}"}]
        elif header := self.describe(model).header:
            preset = gguf_names.label(self.describe(model).name) in (None, *GGUF_BITS)
            candidates = [_on_llama_cpp(header.precision) if preset and header.precision in GGUF_BITS else {}]
        elif (source := self.describe(model)).exported:
            candidates = [{}]
        elif source.shape.kind.own_requests:
            candidates = [{"precision": source.shape.kind.published}]
        else:
            precisions: tuple[str, ...] = (
                ("fp32", "bf16") if self.describe(model).shape.encoder_layers else REFERENCES
            )
            on_llama_cpp = not local or any(variant.runtime == "llama.cpp" for variant in local)
            if precisions == REFERENCES and on_llama_cpp and any(s.answer_schema for s in self.study.sets):
                precisions = REFERENCES[1:]  # fp32 would decode freely, and so be too easy to match
            candidates = [{"precision": precision} for precision in precisions]
        for entry in candidates:
            reference = self.placed(Variant.model_validate({"model": model, **entry}))
            if fits(reference, self.source(reference)):
                break
        if entry != candidates[0]:
            self.defaults.append(f"{candidates[0]['precision']} does not fit in this machine's memory.")
        for variant in variants:
            same = reference.model_copy(update={"name": variant.name, "precision": variant.precision})
            as_it_is = variant.precision is None and reader_of(str(reference.model)) is not None
            if variant.dump() == same.dump() and (as_it_is or variant.precision == reference.precision):
                return variant
        taken = any(variant.name == reference.name for variant in variants)
        return reference.model_copy(update={"name": f"{reference.name}-reference"}) if taken else reference

    def default_variants(self, reference: Variant) -> list[Variant]:
        assert self.study.model is not None
        files = self.choices(self.study.model)
        source = self.describe(reference.model)
        header, kind = source.header, source.shape.kind
        if source.exported not in ("", "fp32") or (
            header and GGUF_BITS.get(header.precision, 0) < 16 and not files
        ):
            return []  # quantizing twice loses more than anyone would in practice
        usual = WITHOUT_GGUF[: 1 if kind.tabular else None] if kind.own_requests else DEFAULT_VARIANTS
        if files:
            ready = (gguf_names.labelled(files, name) for name in usual)
            others = [named for named in ready if named and not str(reference.model).endswith(f"/{named[0]}")]
            return [self.placed(Variant.model_validate(str(gguf_names.label(named[0])))) for named in others]
        if source.shape.encoder_layers:
            usual = ("bf16", "int8") if find_spec("torchao") else ("bf16",)
        return [
            self.placed(variant)
            for variant in map(Variant.model_validate, usual)
            if (variant.runtime, variant.precision)
            != (reference.runtime, reference.precision or source.exported)
            if runtime_of(variant).is_installed and not _misfit(variant, source)
            if not runtime_of(variant).prefixed or (self.study.device == "cpu" and not header)
        ]

    def variants(self) -> tuple[list[Variant], str]:
        """The reference comes first, since the others are scored against it."""
        variants = [self.placed(variant) for variant in self.study.variants]
        if self.study.reference:
            reference = next(variant for variant in variants if variant.name == self.study.reference)
        else:
            reference = self.default_reference(variants)
            self.defaults.append(f"reference: {reference.name}")
        if not variants:
            variants = self.default_variants(reference)
            self.defaults.append(f"variants: {', '.join(variant.name for variant in [reference, *variants])}")
        return [reference, *(variant for variant in variants if variant is not reference)], reference.name
