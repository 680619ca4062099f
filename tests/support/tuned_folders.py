"""A tuned model's folder that has only its manifest."""

import dataclasses

from trimfleet.core.manifest import MANIFEST, Manifest, Port
from trimfleet.core.ranges import Axis, Range, Usual

BATCH, LENGTH = Range("batch", 1, 32, (Axis("x", 0),)), Range("length", 1, 256, (Axis("x", 1),))
USUAL = (Usual({"batch": 1, "length": 8}, 0.2), Usual({"batch": 5, "length": 24}, 0.8))


def tuned_folder(folder, ranges=(BATCH, LENGTH), usual=USUAL, device_class="", **shapes):
    folder.mkdir(parents=True, exist_ok=True)
    ports = tuple(Port(name, shape, "float32") for name, shape in (shapes or {"x": (2, 7)}).items())
    types = {field.name: field.type for field in dataclasses.fields(Manifest)}
    fields = {name: kind() for name, kind in types.items() if name != "relative_error"}
    fields |= {"inputs": ports, "outputs": ports, "threads": 1, "version": 2}
    fields |= {"ranges": ranges, "usual": usual, "device_class": device_class}
    (folder / MANIFEST).write_text(Manifest(**fields).dumps())
    return folder
