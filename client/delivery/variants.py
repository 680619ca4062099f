"""Finds a served model's variants in its tuned folders: by device class, batch and sizes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from trimfleet.client.files import as_text
from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import MANIFEST, Manifest, batch_of, read_manifest
from trimfleet.core.ranges import free, shapes_at
from trimfleet.core.run_sizes import (
    MOST_BATCHES,
    batch_range,
    batches_in,
    leading_ranges,
    sizes_for,
)
from trimfleet.core.serving import MOST_VARIANTS, Variant

Folder = str | os.PathLike[str]
Variants = dict[Path, list[Variant]]
"""Each folder's. They have no `files` yet."""
_DEPTH = 2  # Batch sizes from a job file, each fanned out to device classes.


def _tuned_in(folder: Path, depth: int = _DEPTH) -> list[Path]:
    if os.path.exists(folder / MANIFEST):
        return [folder]
    inner = sorted(folder.glob("[!.]*/")) if depth and os.path.isdir(folder) else []
    return [found for each in inner for found in _tuned_in(each, depth - 1)]


def _at(manifest: Manifest, sizes: Mapping[str, int]) -> Manifest:
    """With its inputs at these sizes. Its outputs get no sizes, since only a run would tell."""
    if not manifest.ranges:
        return manifest
    shapes = shapes_at(manifest.ranges, manifest.input_shapes, sizes)
    return replace(
        manifest,
        inputs=tuple(replace(port, shape=shapes[port.name]) for port in manifest.inputs),
        outputs=tuple(replace(port, shape=()) for port in manifest.outputs),
    )


def manifests_in(folders: Sequence[Folder], *, batches: bool) -> dict[Path, Manifest]:
    """Of one model, which may have been tuned for several classes, or with `batches`, sizes."""
    found = {
        path: read_manifest(path)
        for folder in map(Path, folders)
        for path in _tuned_in(folder) or [folder]
    }

    def interface(manifest: Manifest) -> object:
        ports = (*manifest.inputs, *manifest.outputs)
        return [
            (p.name, p.dtype, p.shape[batches and p.shape[:1] == (batch_of(manifest),) :])
            for p in ports
        ]

    if not found:
        raise BadInputError("give the folder of a tuned model")
    first, expected = next(iter(found.items()))
    seen: dict[tuple[int, str], Path] = {}
    highest = {each.name: each.high for each in free(expected.ranges)}
    for path, manifest in found.items():
        if set(manifest.ranges) != set(expected.ranges):
            raise BadInputError(
                f"{first} and {path} were not tuned for the same ranges. Give one of them."
            )
        largest = _at(manifest, highest)
        if interface(largest) != interface(_at(expected, highest)):
            apart = " in more than the first size, which is the batch" if batches else ""
            raise BadInputError(
                f"the inputs or outputs of {first} and {path} differ{apart}. Give one model's "
                "folders."
            )
        if (twin := seen.setdefault((batch_of(largest), manifest.device_class), path)) != path:
            raise BadInputError(
                f"{twin} and {path} are for the same batch size and device class. Give one of them."
            )
    return found


def _variant(path: Path, manifest: Manifest, sizes: dict[str, int], batch: str = "") -> Variant:
    """`batch` names the range that is the batch, if that is not the first size."""
    return Variant(
        {},
        as_text(os.path.abspath(path)),
        max(1, sizes[batch] if batch else batch_of(_at(manifest, sizes))),
        manifest.threads,
        manifest.device_class,
        bool(manifest.gpu),
        sizes,
    )


def colocated_variants(folder: Folder, sizes: Mapping[str, int] | None) -> Variants:
    manifests = manifests_in([folder], batches=False)
    chosen = sizes_for(next(iter(manifests.values())), sizes, str(folder))
    return {path: [_variant(path, manifest, chosen)] for path, manifest in manifests.items()}


def throttled_variants(
    folders: Sequence[Folder], sizes: Mapping[str, int] | None, batch: str
) -> Variants:
    """Several for a folder whose batch has a range, unless the `sizes` fix that."""
    manifests, given = manifests_in(folders, batches=True), sizes or {}
    first = next(iter(manifests.values()))
    chosen, own = sizes_for(first, given, str(folders[0])), batch_range(first, batch)
    points = [chosen]
    if own and own.name not in given:
        if not batch and len(leading := [n for n in leading_ranges(first) if n not in given]) > 1:
            raise BadInputError(
                f"the inputs begin with the ranges {', '.join(map(repr, leading))}, so any could "
                f"be the batch. Name it, as in --batch {own.name}."
            )
        most = min(MOST_BATCHES, MOST_VARIANTS // len(manifests))
        points = [chosen | {own.name: n} for n in batches_in(own, chosen[own.name], most)]
    return {
        path: [_variant(path, manifest, each, batch) for each in points]
        for path, manifest in manifests.items()
    }
