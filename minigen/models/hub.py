"""From a model's name to a local folder. A Hub model is downloaded once, and after that no network is used.

The Hub's client is imported inside each function: it is slow to import, and an app that ships a folder never needs it.
"""

import contextlib
import fnmatch
import os
import re
from collections.abc import Callable
from pathlib import Path

from minigen.core.errors import ModelError
from minigen.models.config import ELSEWHERE

SMALL_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
SMALL_FILES += ["special_tokens_map.json", "chat_template.jinja", "additional_chat_templates/*.jinja"]
SMALL_FILES += ["chat_template.json", "model.safetensors.index.json"]
WEIGHT_FILES = ["model*.safetensors"]
HUB_SECONDS = 30  # for the Hub to say what it has

Check = Callable[[Path], object]


def locate(model: str | os.PathLike[str], revision: str | None = None, check: Check = lambda _: None) -> Path:
    """The folder of a whole model. Before any weights are downloaded, `check` sees the small files and may raise."""
    if not isinstance(model, str | os.PathLike):
        raise ModelError(f"model must be a folder or a Hub id, not {model!r:.40}")
    folder, name = Path(model).expanduser(), os.fspath(model)
    if folder.is_dir():
        _refuse_other_formats(name, [path.name for path in folder.iterdir()])
        return folder
    _refuse_other_formats(name, [name])
    if folder.exists() or not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise ModelError(f"{name!r} is neither a folder nor a Hub id such as 'owner/name'")

    try:
        cached = _cached(name, revision)
        if cached and _has_template_files(cached):
            return cached
        return _download(name, cached.name if cached else revision, check)  # the same snapshot keeps its weights
    except Exception as error:  # the Hub's client passes on the errors of whichever HTTP library it uses
        raise _explained(error, name, revision) from error


def _refuse_other_formats(name: str, files: list[str]) -> None:
    if "adapter_config.json" in files and not fnmatch.filter(files, WEIGHT_FILES[0]):
        raise ModelError(f"{name} is an adapter; merge it into its model first, as with mlx_lm.fuse. {ELSEWHERE}")
    if fnmatch.filter(files, "*.gguf") and not fnmatch.filter(files, WEIGHT_FILES[0]):
        raise ModelError(f"{name} is in GGUF, which llama.cpp runs; minigen needs the model's safetensors. {ELSEWHERE}")


def _has_needed_files(folder: Path) -> bool:
    """An interrupted download leaves some of the shards, whose names say how many there are."""
    files = [path.name for path in folder.glob(WEIGHT_FILES[0])]
    counts = [int(count) for count in re.findall(r"-of-(\d+)\.", " ".join(files))]
    has_weights = bool(files) and all(counts.count(count) >= count for count in counts)
    return has_weights and (folder / "config.json").exists() and (folder / "tokenizer.json").exists()


def _has_template_files(folder: Path) -> bool:
    """Another program may have fetched only some files. Without its template, a model would get prompts raw."""
    if _absence_mark(folder).exists():
        return True
    config = folder / "tokenizer_config.json"
    return config.exists() and (any(folder.glob("chat_template.j*")) or b'"chat_template"' in config.read_bytes())


def _absence_mark(folder: Path) -> Path:
    """The Hub's cache keeps an empty file here once it is known that a snapshot has no template file."""
    return folder.parent.parent / ".no_exist" / folder.name / "chat_template.jinja"


def _cached(name: str, revision: str | None) -> Path | None:
    """A snapshot that has its weights."""
    from huggingface_hub import constants, snapshot_download

    home = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    revisions = [revision]
    if revision is None and (home / "refs/main").exists():  # fetching any one file may move main to a newer snapshot
        named = {path.read_bytes() for path in home.glob("refs/**/*") if path.is_file()}  # Finder's are not text
        newest_first = sorted(home.glob("snapshots/*"), key=os.path.getmtime, reverse=True)
        revisions += [path.name for path in newest_first if path.is_dir() and path.name.encode() not in named]
    for each in revisions:
        with contextlib.suppress(FileNotFoundError):
            folder = snapshot_download(
                name, revision=each, allow_patterns=SMALL_FILES + WEIGHT_FILES, local_files_only=True
            )
            if _has_needed_files(Path(folder)):
                return Path(folder)
    return None


def _download(name: str, revision: str | None, check: Check) -> Path:
    """The weights come last, so a snapshot that has them has everything. Files that came earlier are kept."""
    from huggingface_hub import hf_hub_download, model_info

    listing = model_info(name, revision=revision or "main", timeout=HUB_SECONDS)
    files = [sibling.rfilename for sibling in listing.siblings or ()]
    _refuse_other_formats(name, files)
    if "tokenizer.json" not in files:
        raise ModelError(f"{name} has no tokenizer.json, which minigen needs. {ELSEWHERE}")

    def fetch(patterns: list[str]) -> None:
        for file in [file for pattern in patterns for file in fnmatch.filter(files, pattern)]:
            hf_hub_download(name, file, revision=listing.sha)

    folder = Path(hf_hub_download(name, "config.json", revision=listing.sha)).parent
    fetch(SMALL_FILES)
    check(folder)
    if not _has_template_files(folder) and "chat_template.jinja" not in files:
        _absence_mark(folder).parent.mkdir(parents=True, exist_ok=True)
        _absence_mark(folder).touch()
    fetch(WEIGHT_FILES)
    hf_hub_download(name, "config.json", revision=revision)  # asking by the branch's name makes it name this snapshot
    return folder


def _explained(error: Exception, name: str, revision: str | None) -> ModelError:
    from huggingface_hub import errors

    match error:
        case ModelError():
            return ModelError(str(error))
        case errors.GatedRepoError():
            return ModelError(f"{name} is gated: accept its terms on huggingface.co, then run `hf auth login`")
        case errors.RevisionNotFoundError():
            return ModelError(f"{name} has no revision {revision!r}")
        case errors.RepositoryNotFoundError():
            return ModelError(f"{name} is not a folder, and is not on the Hub or is private")
    cause = " ".join(str(error.__cause__ or error).split()) or "the Hub did not answer"
    return ModelError(
        f"{name} is not a folder, is not cached with all its files, and could not be downloaded: {cause:.300}"
    )
