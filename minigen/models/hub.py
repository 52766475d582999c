"""From a model's name to a local folder. A Hub model is downloaded once, and then also works offline."""

import os
import re
from pathlib import Path
from typing import Any

from minigen.errors import ModelError

SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


def locate(model: str | os.PathLike[str], revision: str | None, files: list[str]) -> Path:
    """The folder that holds these files of a model."""
    if not isinstance(model, str | os.PathLike):
        raise ModelError(f"model must be a folder or a Hub id, not {model!r:.40}")
    folder, name = Path(model).expanduser(), os.fspath(model)
    if folder.is_dir():
        return folder
    if folder.exists() or not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise ModelError(f"{name!r} is neither a folder nor a Hub id such as 'owner/name'")

    # Imported here because it is slow to import, and an app that ships a folder never needs it.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class Progress(tqdm):
        """Stays silent when everything is in the cache."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 1})

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=files, tqdm_class=Progress))
    except errors.GatedRepoError as error:
        raise ModelError(f"{name} is gated: accept its terms on huggingface.co, then run `hf auth login`") from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{name} has no revision {revision!r}") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(f"{name} is not a folder, and is not on the Hub or is private") from error
    except Exception as error:  # the Hub client passes on the errors of whichever HTTP library it uses
        cause = " ".join(str(error.__cause__ or error).split())
        raise ModelError(f"{name} is not a folder, is not cached, and could not be downloaded: {cause:.300}") from error
