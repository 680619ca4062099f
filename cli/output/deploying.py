"""The summary's rows on how to call a model that was written to a folder."""

from pathlib import Path

from trimfleet.client.delivery.destination import delivered_as
from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import DROP_IN, LIBRARY, NO_TENSOR, Port, read_manifest
from trimfleet.core.ranges import Axis
from trimfleet.core.text.user_text import listed

_MAX_INPUTS = 6


def inputs_in_words(folder: Path) -> str:
    """Each input's name, type and shape. An axis with a range has the range's name."""
    try:
        manifest = read_manifest(folder)
    except BadInputError:  # A newer fleet's format. The model is still good on a newer host.
        return ""
    ranged = {axis: each.name for each in manifest.ranges for axis in each.axes}

    def in_words(port: Port) -> str:
        if port.dtype == NO_TENSOR:
            return f"{port.name}: a sequence or a map"
        sizes = (ranged.get(Axis(port.name, i), str(size)) for i, size in enumerate(port.shape))
        return f"{port.name}: {port.dtype}[{','.join(sizes)}]"

    return listed([in_words(port) for port in manifest.inputs], _MAX_INPUTS)


def deploying_rows(folder: Path) -> list[tuple[str, str]]:
    """A line of Python for each runtime that takes the model."""
    rows = [("to run it", f"trimfleet.runtime.load({str(folder)!r}).run(inputs)")]
    if drop_in := delivered_as(folder, DROP_IN):
        register = f"options.register_custom_ops_library({str(folder / LIBRARY)!r})"
        session = f"onnxruntime.InferenceSession({str(drop_in)!r}, options)"
        rows.append(("  or", f"{register}; {session}"))
    return rows
