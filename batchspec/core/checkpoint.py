"""A model's files, in a folder or on the Hugging Face Hub. Weights are fetched only on demand."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm

from batchspec.core.errors import BatchspecError, Incomplete
from batchspec.core.retry import one_line, transient_cause, with_backoff

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

# transformers saves a model's further chat templates, such as one for tools, in this folder.
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", _NAMED_TEMPLATES]
# The Hub's patterns match across folders, so they would also ask for Llama's original/params.json.
# A pattern cannot be negated, so the folder of templates is spared by its first letter.
_SUBFOLDERS = ["*/*.json", "*/*.model", "[!a]*/*"]
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json"]
_SAMPLE = "Name a river, and its 2 banks."
_INDEX = "model.safetensors.index.json"
PICKLED_WEIGHTS = "pytorch_model.bin"


@dataclass(frozen=True)
class Checkpoint:
    name: str  # It is spelled as the user gave it.
    folder: Path
    commit: str | None  # This is the Hub commit, or None for a local folder.

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "Checkpoint":
        folder = Path(os.path.expanduser(name))
        if folder.is_dir():
            if revision is not None:
                raise BatchspecError(f"a revision applies to Hub models, but {name} is a folder")
            checkpoint = cls(name, folder, None)
        elif folder.is_file():
            raise BatchspecError(f"{name} is a file; a model is a folder with config.json")
        elif name.startswith(("/", "./", "../", "~")):
            raise BatchspecError(f"there is no model folder {name}")
        else:
            folder = _download(
                name, revision, _SMALL_FILES, ignore_patterns=_SUBFOLDERS, tqdm_class=_NoBar
            )
            checkpoint = cls(name, folder, folder.name)
        if not (folder / "config.json").is_file():
            raise BatchspecError(f"{name} has no config.json, so it is not a transformers model")
        return checkpoint

    @classmethod
    def cached(cls, name: str, commit: str, files: Sequence[str]) -> "Checkpoint | None":
        """Finds the checkpoint without a call to the Hub, if the cache has all of `files`."""
        names = ("config.json", *files)
        paths = [try_to_load_from_cache(name, file, revision=commit) for file in names]
        if not files or not all(isinstance(path, str) for path in paths):
            return None
        return cls(name, Path(str(paths[0])).parent, commit)

    def named_templates(self) -> dict[str, str]:
        paths = sorted(self.folder.glob(_NAMED_TEMPLATES))
        return {path.stem: path.read_text("utf-8", "replace") for path in paths}

    def small_files(self) -> list[str]:
        paths = (path for pattern in _SMALL_FILES for path in self.folder.glob(pattern))
        return sorted(path.relative_to(self.folder).as_posix() for path in paths)

    def read_json(self, file: str) -> dict[str, Any]:
        """Parses a JSON file of the checkpoint. A missing file reads as an empty object."""
        path = self.folder / file
        try:
            content = json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise BatchspecError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise BatchspecError(f"{path} does not hold a JSON object")
        return content

    def weight_files(self, pickled: bool = False) -> list[Path]:
        """Fetches the safetensors files. With `pickled`, pytorch_model.bin may replace them."""
        index = self.read_json(_INDEX).get("weight_map", {})
        if not isinstance(index, dict) or not all(isinstance(n, str) for n in index.values()):
            raise BatchspecError(f"{self.folder / _INDEX} does not map tensors to files")
        sharded = sorted(set(index.values()))
        choices = [sharded or ["model.safetensors"], *[[PICKLED_WEIGHTS]] * pickled]
        for download in (False, True) if self.commit is not None else (False,):
            for names in choices:
                if download:
                    _download(self.name, self.commit, names)
                if all((self.folder / name).is_file() for name in names):
                    return [self.folder / name for name in names]
        missing = next(name for name in choices[0] if not (self.folder / name).is_file())
        advice = f" and no {PICKLED_WEIGHTS}" if pickled else "; only safetensors weights load"
        raise BatchspecError(f"{self.name} has no {missing}{advice}")

    def config(self) -> "PreTrainedConfig":
        from transformers import CONFIG_MAPPING, AutoConfig  # The import takes seconds.

        if (family := self.read_json("config.json").get("model_type")) not in CONFIG_MAPPING:
            raise BatchspecError(
                f"{self.name}: this release of transformers does not know model_type {family}, "
                "and code from a model's repository is never run"
            )
        try:
            config: PreTrainedConfig = AutoConfig.from_pretrained(
                self.folder, trust_remote_code=False
            )
        except Exception as error:  # Config validation has its own hierarchy of errors.
            raise BatchspecError(f"cannot read the config of {self.name}: {error}") from error
        return config

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in _TOKENIZER_FILES)

    @property
    def processor_template(self) -> str | None:
        """The chat template in chat_template.json, which transformers gives only to processors."""
        template = self.read_json("chat_template.json").get("chat_template")
        return template if isinstance(template, str) else None

    def tokenizer(self) -> "PreTrainedTokenizerBase":
        # A refused job skips this slow import.
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        if not self.has_tokenizer:
            raise BatchspecError(f"{self.name} has no tokenizer files")
        try:
            # Whether mistral-common happens to be installed must not change the prompts.
            options = {"mistral_format": False} if (self.folder / "tekken.json").is_file() else {}
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=False, **options
            )
            # A tokenizer class replaces parts of tokenizer.json with its own, which garbles text if
            # the checkpoint names the wrong class. The generic class takes the file as it is.
            if round_trip(tokenizer) != _SAMPLE and (self.folder / "tokenizer.json").is_file():
                tokenizer = PreTrainedTokenizerFast.from_pretrained(self.folder)
            returned = round_trip(tokenizer)
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            raise BatchspecError(f"cannot load the tokenizer of {self.name}: {error}") from error
        if returned != _SAMPLE:
            raise BatchspecError(
                f"the tokenizer of {self.name} changes text: {_SAMPLE!r} comes back as {returned!r}"
            )
        tokenizer.chat_template = tokenizer.chat_template or self.processor_template
        return tokenizer


def round_trip(tokenizer: "PreTrainedTokenizerBase", text: str = _SAMPLE) -> str:
    """Returns what the text becomes when it is tokenized and decoded again."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False)).strip()


class _NoBar(tqdm):
    """The Hub's client would draw a bar at every start, for files that it already has."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _download(name: str, revision: str | None, patterns: list[str], **options: Any) -> Path:
    try:
        fetch = partial(
            snapshot_download, name, revision=revision, allow_patterns=patterns, **options
        )
        return Path(with_backoff(fetch))
    except Exception as error:  # The Hub client's errors differ by version and HTTP library.
        if cause := transient_cause(error):
            raise Incomplete(
                f"model {name!r} is not a folder, and the Hub is busy or unreachable: "
                f"{one_line(cause)}"
            ) from error
        at = f" at revision {revision}" if revision else ""
        raise BatchspecError(
            f"model {name!r} is not a folder, and the Hub did not provide it{at}: {one_line(error)}"
        ) from error
