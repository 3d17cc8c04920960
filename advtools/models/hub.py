"""Hugging Face models: fetching them once, and loading them without running their code."""

import os
from pathlib import Path
from typing import Any

from advtools.errors import InputError, reason
from advtools.files.disk import digest, file_digest
from advtools.progress import log

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
LONGEST_WAIT = 24 * 3600  # seconds


def _weights(folder: Path) -> list[Path]:
    return next((found for pattern in _WEIGHTS if (found := sorted(folder.glob(pattern)))), [])


def snapshot(name: str) -> Path:
    """The folder of a model id, or the folder itself. Only a model that is not cached touches the network."""
    if Path(name).is_dir():
        if not _weights(Path(name)) or not Path(name, "config.json").is_file():
            raise InputError(f"{name} is no Hugging Face model folder: it needs config.json and weights")
        return Path(name).resolve()
    import huggingface_hub as hub
    from huggingface_hub import constants

    # For a slow mirror these may be set to decades, which overflows the HTTP library's wait for a connection.
    for setting in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, setting, min(getattr(constants, setting), LONGEST_WAIT))
    try:
        cached = hub.try_to_load_from_cache(name, "config.json")
        if isinstance(cached, str) and _weights(Path(cached).parent):
            return Path(cached).parent
        log.info("downloading %s", name)
        # Settings first: a snapshot that has its weights is then a whole one.
        folder = Path(hub.snapshot_download(name, allow_patterns=["*.json"]))
        for pattern in _WEIGHTS:
            if not _weights(folder):
                hub.snapshot_download(name, allow_patterns=[pattern])
    except Exception as error:  # the hub client and its HTTP library have many kinds
        raise InputError(
            f"cannot download {name} ({reason(error)}); on a connected machine run `hf download {name}` and copy its "
            f"folder into {constants.HF_HUB_CACHE}, or give the path of a folder that holds the model"
        ) from error
    if not _weights(folder):
        raise InputError(f"{name} has no PyTorch or safetensors weights")
    return folder


def folder_digest(folder: Path) -> str:
    return digest([file_digest(path) for path in [*_weights(folder), *sorted(folder.glob("*config.json"))]])


def pretrained(auto_class: str, folder: Path, **options: Any) -> Any:
    """`transformers.<auto_class>.from_pretrained`, offline, quiet and with no remote code."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        loader = getattr(transformers, auto_class)
        return loader.from_pretrained(folder, local_files_only=True, trust_remote_code=False, **options)
    except Exception as error:  # a foreign folder fails in many ways
        raise InputError(f"cannot load {folder} as {auto_class}: {reason(error)}") from error
