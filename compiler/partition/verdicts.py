"""What the screening finds of each node, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from trimfleet.compiler.live.formulas import Shape, symbols_in
from trimfleet.compiler.live.size_tensors import Measures

UNSUPPORTED = "not supported"
RANDOM = "random outputs, which cannot be checked"
VARIES = "sizes or branches depend on the data"
UNKNOWN = "sizes that cannot be inferred"
NOT_NUMBERS = "strings, sequences or other types without kernels"
QUANTISED = "quantised in a way that only ONNX Runtime has kernels for"
WRONG = "our result differed from ONNX Runtime's"
SLOW = "no kernel of ours, and its plain code is slow"
TOO_SMALL = "too little work to be worth a region"
NOT_TOGETHER = "their region failed to compile"
NOT_LIVE = "not supported with sizes that vary"


@dataclass
class Verdicts:
    """Which of a graph's nodes we can compile, and why not the others.

    Nodes go by their places in `OnnxGraph.nodes`. One that only computes a constant, or sizes, is
    in neither `work` nor `reasons`.

    With ranges, `shapes` has each tensor's in the symbols that `names` names. For a tensor of
    sizes, `holds` has all the formulas that it was computed from.
    """

    work: dict[int, int] = field(default_factory=dict)
    reasons: dict[int, str] = field(default_factory=dict)
    measures: Measures = field(default_factory=Measures)
    names: Sequence[str] = ()
    shapes: dict[str, Shape] = field(default_factory=dict)
    holds: dict[str, Shape] = field(default_factory=dict)

    def with_roots(self, values: Sequence[str]) -> list[str]:
        """These, and the values that a region must take to know the symbols in them."""
        found = list(values)
        for name in found:
            symbols = symbols_in(*self.shapes.get(name, ()), *self.holds.get(name, ()))
            roots = {self.measures.roots[symbol.number].input for symbol in symbols}
            found += sorted(roots.difference(found))
        return found
