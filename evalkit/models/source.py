"""From what a study calls a model to its files: described first, fetched only when needed."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evalkit.core import gguf_names
from evalkit.core.errors import InputError, suggest
from evalkit.core.files import digest, file_sha256
from evalkit.models import checkpoint, gguf_file
from evalkit.models.checkpoint import EncoderSettings
from evalkit.models.config_shape import config_shape
from evalkit.models.full_config import full_config
from evalkit.models.gguf_file import GgufHeader, is_gguf
from evalkit.models.gguf_shape import gguf_shape
from evalkit.models.hub import Repo, find_repo, split_location
from evalkit.models.image_shape import classifies_images, image_shape
from evalkit.models.kinds import CLASSIFIER, RERANKER
from evalkit.models.shape import UNLIMITED, Shape

_SETTINGS = (".json", ".txt", ".model", ".jinja", ".tiktoken")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_GGUF_POOLING = {1: "mean", 2: "cls", 3: "lasttoken"}


@dataclass(frozen=True)
class Source:
    name: str
    shape: Shape
    folder: Path | None  # where the settings and tokenizer are; none for a GGUF that is still on the Hub
    settings: list[str]  # file names, relative to the folder or repository
    weights: list[str]
    repo: Repo | None = None
    header: GgufHeader | None = None  # for a GGUF
    encoder: EncoderSettings | None = None
    is_file: bool = False  # the first of its `weights` is the model, as with a GGUF
    exported: str = ""  # the precision of an ONNX file

    @property
    def download_bytes(self) -> int | None:
        """What is still to be fetched; None where the Hub does not say."""
        repo = self.repo
        sizes = [repo.size_bytes(file) for file in self.weights if not repo.cached(file)] if repo else []
        return None if None in sizes else sum(filter(None, sizes))

    @property
    def at_hand(self) -> bool:
        """Whether its tokenizer can be used without downloading weights."""
        return not (self.header and self.repo and not all(map(self.repo.cached, self.weights)))

    def tokenizer_path(self) -> Path:
        return self.fetch() if self.header or not self.folder else self.folder

    def tokenizer_sha256(self) -> str:
        if self.header:
            return self.sha256()
        return digest([(file, file_sha256(self.tokenizer_path() / file)) for file in self.settings])

    def fetch(self) -> Path:
        """The checkpoint's folder, or the GGUF's first shard."""
        folder = self.repo.download(self.weights) if self.repo else self.folder
        assert folder is not None
        return folder / self.weights[0] if self.header or self.is_file else folder

    def sha256(self) -> str:
        """Of a single file, its own hash; of several, the hash of theirs."""
        folder = self.repo.download(self.weights) if self.repo else self.folder
        assert folder is not None
        hashes = [file_sha256(folder / file) for file in (*self.weights, *self.settings)]
        return hashes[0] if len(hashes) == 1 else digest(hashes, length=64)


def gguf_choices(model: str) -> list[str]:
    """The first shards in a folder or repository that holds GGUF files and no checkpoint."""
    if is_gguf(model) or _tag(model) or model.endswith("/config.json"):
        return []
    files = listing(model)[1]
    return [] if any(file.endswith((".safetensors", ".bin")) for file in files) else _ggufs(files)


def _ggufs(files: list[str]) -> list[str]:
    models = set(gguf_names.models_among(list(filter(is_gguf, files))))
    firsts = {gguf_file.shard_names(file)[0] for file in models}
    # Some repositories hold a file both whole and split.
    return sorted(file for file in firsts if re.sub(r"-00001-of-\d{5}", "", file) not in models - {file})


def gguf_named(model: str, files: list[str], wanted: str, where: str = "model") -> str:
    """The one of a repository's `files` that has this quantization, as a `model`."""
    named = gguf_names.labelled(files, wanted)
    if not named:
        raise InputError(
            f"{where}: {model} has no file for '{wanted}'. It has: {', '.join(files) or 'no GGUF'}."
        )
    if len(named) > 1:
        raise InputError(
            f"{where}: {model} has several {wanted} files: {', '.join(named)}. "
            f"Give the one that you mean as a 'model', such as {model}/{named[0]}."
        )
    return f"{model}/{named[0]}"


def _tag(model: str) -> str:
    return "" if Path(model).is_absolute() and Path(model).exists() else gguf_names.split_tag(model)[1]


def describe(model: str, trust_remote_code: bool = False) -> Source:
    """Reads a model's settings, and downloads none of its weights."""
    if tag := _tag(model):
        repository = model.removesuffix(f":{tag}")
        model = gguf_named(repository, _ggufs(listing(repository)[1]), tag)
    source = _describe_gguf(model) if is_gguf(model) else _describe_checkpoint(model, trust_remote_code)
    return _as_reranker(source)


def describe_config(model: str) -> tuple[Shape, dict[str, Any]]:
    """Its shape and its config, from a folder or a repository that need hold nothing else. No code of it runs."""
    model = model.removesuffix("/config.json")
    repo, files = listing(model)
    if "config.json" not in files:
        raise InputError(f"model: {model} has no config.json. Give a folder that holds one, or a .gguf.")
    config = full_config(repo.download(["config.json"]) if repo else Path(model))
    # A quantized repository's own count is of packed numbers.
    parameters = repo.parameters if repo and not config.get("quantization_config") else None
    return config_shape(model, config, "modules.json" in files, parameters), config


def describe_export(model: str, weights: list[str], trust_remote_code: bool) -> Source:
    """Files that were exported from a checkpoint, with that checkpoint's settings from a folder or repository."""
    return _as_reranker(replace(_describe_checkpoint(model, trust_remote_code, weights), is_file=True))


def _as_reranker(source: Source) -> Source:
    """A classifier with one output scores a pair of texts. Its limit holds for each pair, not for a request."""
    if not (source.shape.kind == CLASSIFIER and source.encoder and len(source.encoder.labels) < 2):
        return source
    return replace(source, shape=replace(source.shape, task=RERANKER.name, context=UNLIMITED))


def listing(model: str) -> tuple[Repo | None, list[str]]:
    folder = Path(model)
    if not folder.is_absolute():
        repo = find_repo(model)
        return repo, sorted(repo.files)
    if not folder.is_dir():
        raise InputError(f"model: {model} is not a folder or a .gguf file. Paths count from the study file.")
    found = (file for pattern in ("*", "*/*") for file in folder.glob(pattern) if file.is_file())
    return None, sorted(file.relative_to(folder).as_posix() for file in found)


def _describe_checkpoint(model: str, trust_remote_code: bool, exported: list[str] | None = None) -> Source:
    repo, files = listing(model)
    caveat = repo.caveat if repo else ""
    if "config.json" not in files:
        raise InputError(
            f"model: {model} has no config.json. Give a folder from save_pretrained, or a .gguf.{caveat}"
        )
    exports = [file for file in files if file.endswith(".onnx")]
    if exports and not exported and not any(file.endswith((".safetensors", ".bin")) for file in files):
        raise InputError(f"model: {model} has only ONNX files. Name one, such as {model}/{exports[0]}.")
    # Subfolders hold other exports of the model, except sentence-transformers' numbered modules.
    files = [file for file in files if "/" not in file or file[0].isdigit()]
    settings = [file for file in files if file.endswith(_SETTINGS + ((".py",) if trust_remote_code else ()))]
    folder = repo.download(settings) if repo else Path(model)
    weights = exported or _weight_files(model, folder, files, caveat)
    config = full_config(folder)
    if config.get("auto_map") and not trust_remote_code and not _built_in(config):
        raise InputError(
            f"model: {model} runs its own Python code. Read it, then set trust_remote_code: true."
        )
    if config.get("quantization_config") and not exported:
        raise InputError(
            f"model: {model} is already quantized. Give its original, or serve it as an endpoint."
        )
    parameters = repo.parameters if repo else None
    main = [file for file in weights if "/" not in file]
    if not exported and all(
        file.endswith(".safetensors") and (not repo or repo.cached(file)) for file in main
    ):
        parameters = checkpoint.count_parameters([folder / file for file in main])
    if classifies_images(config):
        shape = image_shape(config, parameters)
    else:
        shape = config_shape(model, config, "modules.json" in files, parameters)
    encoder = None if shape.kind.decodes else checkpoint.encoder_settings(folder, shape.context)
    return Source(model, shape, folder, settings, weights, repo, encoder=encoder)


def _weight_files(model: str, folder: Path, files: list[str], caveat: str) -> list[str]:
    modules: dict[str, str] = {}  # each numbered module's weights, in the better format that it has
    for single in _WEIGHTS:
        for file in files:
            if file.endswith(f"/{single}"):
                modules.setdefault(file.removesuffix(single), file)
    for single in _WEIGHTS:
        index = checkpoint.read_json(folder / f"{single}.index.json")
        shards = [single] if single in files else sorted(set(index.get("weight_map", {}).values()))
        if missing := [shard for shard in shards if shard not in files]:
            raise InputError(f"model: {model} lacks {missing[0]}. Download or save it again.{caveat}")
        if shards:
            return [*shards, *modules.values()]
    raise InputError(
        f"model: {model} has no {' or '.join(_WEIGHTS)}. Download or save it again, "
        f"or price it from its config with 'evalkit estimate'.{caveat}"
    )


def _built_in(config: dict[str, Any]) -> bool:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return config.get("model_type") in CONFIG_MAPPING_NAMES


def _describe_gguf(model: str) -> Source:
    path, repo, folder = Path(model), None, None
    if path.is_absolute():
        folder, shards, header = path.parent, gguf_file.shard_names(path.name), gguf_file.read_header(path)
    elif len(path.parts) < 3:
        raise InputError(
            f"model: there is no file {model} beside the study. One on the Hub is owner/name/file.gguf."
        )
    else:
        file = split_location(model)[2]
        repo, shards = find_repo(model.removesuffix(f"/{file}")), gguf_file.shard_names(file)
        if missing := [shard for shard in shards if shard not in repo.files]:
            cure = repo.caveat.strip() or suggest(missing[0], filter(is_gguf, repo.files))
            raise InputError(f"model: {repo.name} has no {missing[0]}. {cure}")
        if all(map(repo.cached, shards)):
            header = gguf_file.read_header(repo.download(shards) / shards[0])
        else:
            header = gguf_file.join_headers([repo.gguf_header(shard) for shard in shards])
    shape = gguf_shape(header, model)
    encoder = None
    if not shape.kind.decodes:
        pooling = _GGUF_POOLING.get(header.setting("pooling_type"), "mean")
        encoder = EncoderSettings(
            shape.context, pooling, labels=header.setting("classifier.output_labels", [])
        )
    return Source(model, shape, folder, [], shards, repo, header, encoder)
