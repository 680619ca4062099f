"""A small ONNX graph, written node by node and lowered by the real importer."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trimfleet.compiler.graph.importer import Importing
from trimfleet.compiler.live.formulas import Extent, Symbol, formula, shape_at
from trimfleet.compiler.live.inputs import Live, Point
from trimfleet.compiler.plan.compiling import Compiled, Sampled, compile_model
from trimfleet.compiler.target import Target
from trimfleet.core.manifest import Port
from trimfleet.core.model import SpaceKind

_OPSET = 20
_NOISE = np.random.default_rng(0).uniform(-1, 1, 4099).astype(np.float32)


class Graph:
    """Values go by their ONNX names. The layers in `bfloat16` may round their operands to that."""

    def __init__(self) -> None:
        self.bfloat16: list[str] = []
        self._inputs: list[Port] = []
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._timed_sizes: dict[Symbol, Sequence[int]] = {}

    def live_size(self, timed: Sequence[int]) -> Extent:
        """A size that only a run knows. Every such size is `timed` at equally many values."""
        symbol = Symbol(len(self._timed_sizes), min(timed) // 2 + 1, 2 * max(timed))
        self._timed_sizes[symbol] = timed
        return formula(symbol)

    def input(self, shape: Sequence[Extent], dtype: str = "float32") -> str:
        sizes: Any = tuple(shape)
        self._inputs.append(Port(f"input{len(self._inputs)}", sizes, dtype))
        return self._inputs[-1].name

    def constant(self, values: Any, dtype: str = "float32") -> str:
        name = f"constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def weights(self, shape: Sequence[int], largest: float = 1, dtype: str = "float32") -> str:
        """A constant of noise within `largest` of zero."""
        return self.constant(np.resize((_NOISE * largest).astype(dtype), shape), dtype)

    def scales(self, count: int) -> str:
        """A positive constant for each of so many channels."""
        return self.constant(0.02 + 0.01 * np.resize(_NOISE, count))

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.node_with_results(1, operator, *inputs, **attributes)[0]

    def node_with_results(
        self, count: int, operator: str, *inputs: str, **attributes: Any
    ) -> list[str]:
        results = [f"value{len(self._nodes)}_{number}" for number in range(count)]
        self._nodes.append(helper.make_node(operator, inputs, results, **attributes))
        return results

    def _sampled(self) -> Sampled | None:
        """As by default in a job, each timed size brings as many input values."""
        if not self._timed_sizes:
            return None
        symbols, timed = (
            tuple(self._timed_sizes),
            list(zip(*self._timed_sizes.values(), strict=True)),
        )
        names = tuple(f"size{symbol.number}" for symbol in symbols)
        live = Live(symbols, names, tuple(port.shape for port in self._inputs))
        rates = [1 / math.prod(shape_at(live.inputs[0], values)) for values in timed]
        points = [Point(at, rate / sum(rates)) for at, rate in zip(timed, rates, strict=True)]
        return Sampled(live, timed[0], points)

    def lowered(self, result: str, target: Target) -> Compiled:
        """The calls that compute `result`. No sample is run and no kernel built, so it is quick."""
        outputs = [onnx.ValueInfoProto(name=result)]
        graph = helper.make_graph(self._nodes, "generated", [], outputs, self._constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)])
        sampled = self._sampled()
        seen = [point.values for point in sampled.points] if sampled else []
        importing = Importing(model, self._inputs, (), None, True, self.bfloat16, seen)
        module = importing.whole([Port(result, (), "")])
        with tempfile.TemporaryDirectory() as folder:
            compiled = compile_model(
                module, target, Path(folder), SpaceKind.OWN, entry="generated", sampled=sampled
            )
        assert compiled is not None
        return compiled
