"""Writes a network as an ONNX model."""

import onnx
import onnx.parser

from benchmarks.gpu_check.networks import EPSILON, Network, Node

INPUT = "v0"


def _integers(name: str, *values: int) -> str:
    return f"{name} = Constant <value_ints={list(values)}> ()"


def _attention(x: str, y: str, heads: int, tokens: int, width: int) -> str:
    return f"""
        {_integers(f"{y}apart", 1, tokens, heads, width // heads)}
        {_integers(f"{y}joined", 1, tokens, width)}
        {y}scale = Constant <value_float={(width // heads) ** -0.5}> ()
        {y}q, {y}k, {y}v = Split <axis=2, num_outputs=3> ({x})
        {y}q4 = Reshape({y}q, {y}apart) {y}qt = Transpose <perm=[0,2,1,3]> ({y}q4)
        {y}k4 = Reshape({y}k, {y}apart) {y}kt = Transpose <perm=[0,2,3,1]> ({y}k4)
        {y}v4 = Reshape({y}v, {y}apart) {y}vt = Transpose <perm=[0,2,1,3]> ({y}v4)
        {y}s = MatMul({y}qt, {y}kt) {y}scaled = Mul({y}s, {y}scale)
        {y}p = Softmax <axis=-1> ({y}scaled) {y}o = MatMul({y}p, {y}vt)
        {y}ot = Transpose <perm=[0,2,1,3]> ({y}o) {y} = Reshape({y}ot, {y}joined)"""


def _text(network: Network, node: Node, y: str) -> str:
    x, weights, bias = ", ".join(f"v{value}" for value in node.inputs), f"{y}w0", f"{y}w1"
    match node.op:
        case "conv":
            window = f"pads={[node.weights[-1] // 2] * 4}, strides={[node.stride] * 2}"
            return f"{y} = Conv <{window}, group={node.groups}> ({x}, {weights}, {bias})"
        case "linear":
            return f"{y}p = MatMul({x}, {weights}) {y} = Add({y}p, {bias})"
        case "norm":
            return f"{y} = LayerNormalization <epsilon={EPSILON:.1e}> ({x}, {weights}, {bias})"
        case "attention":
            return _attention(x, y, node.groups, *network.shape[1:])
        case "max_pool":
            return f"{y} = MaxPool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]> ({x})"
        case "mean":
            return f"{y}p = GlobalAveragePool({x}) {y} = Flatten({y}p)"
        case "add" | "relu" | "gelu" | "softmax":
            return f"{y} = {node.op.title()}({x})"


def as_onnx(network: Network) -> onnx.ModelProto:
    nodes = (_text(network, node, f"v{value}") for value, node in enumerate(network.nodes, 1))
    shape = ",".join("?" * (2 if len(network.shape) == 4 else 3))
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 20]> g (float{list(network.shape)} {INPUT}) '
        f"=> (float[{shape}] v{len(network.nodes)}) {{ {' '.join(nodes)} }}"
    )
    for value in range(1, len(network.nodes) + 1):
        for part, array in enumerate(network.parameters(value)):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, f"v{value}w{part}"))
    return model
