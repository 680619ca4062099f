"""The `trimfleet serve` command for a part of a placement."""

import shlex
from collections.abc import Sequence
from pathlib import PurePosixPath

from trimfleet.core.serving import ServedModel


def _folder_of(model: ServedModel) -> PurePosixPath:
    """The folder that its owner gave. A fan-out's variants lie one level below that."""
    variant = model.variants[0]
    first = PurePosixPath(variant.folder)
    is_fan_out = len(model.variants) > 1 or first.name == variant.device_class != model.name
    return first.parent if is_fan_out else first


def serve_command(models: Sequence[ServedModel]) -> str:
    """Quoted for a shell. Empty if the folders do not give each model a name of its own."""
    folders = [_folder_of(model) for model in models]
    names = [folder.name for folder in folders]
    if not all(names) or len(set(names)) < len(names):
        return ""
    words = ["trimfleet", "serve"]
    words += [str(folder) if folder.is_absolute() else f"./{folder}" for folder in folders]
    for name, model in zip(names, models, strict=True):
        slo = f"{name}={model.slo_ms:.12g}ms"
        words += [f"--slo={slo}"] if name.startswith("-") else ["--slo", slo]
    return shlex.join(words)
