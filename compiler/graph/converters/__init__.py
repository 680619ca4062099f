"""Our converters from ONNX to Relax, for where TVM's are wrong, missing or hinder fusion."""

from trimfleet.compiler.graph.converters import (
    arithmetic,
    attention,
    data_dependent,
    indexing,
    live,
    live_resizing,
    microsoft,
    normalising,
    quantising,
    reductions,
    resizing,
    windows,
)
from trimfleet.compiler.graph.converters.base import Converter

AMENDED: dict[str, Converter] = {
    **arithmetic.CONVERTERS,
    **attention.CONVERTERS,
    **indexing.CONVERTERS,
    **microsoft.CONVERTERS,
    **normalising.CONVERTERS,
    **quantising.CONVERTERS,
    **reductions.CONVERTERS,
    **resizing.CONVERTERS,
    **windows.CONVERTERS,
}
DATA_DEPENDENT = data_dependent.CONVERTERS
"""Tried before `AMENDED`."""
LIVE = {**live.CONVERTERS, **live_resizing.CONVERTERS}
"""In the place of `DATA_DEPENDENT`, for a model with ranges."""
