"""Makes every node's result an output, to find the first that is computed wrongly."""

import onnx


def expose_nodes(model: onnx.ModelProto) -> None:
    """In place. The outputs come in the graph's order, and each is named after its node."""
    graph, inferred = model.graph, onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type for value in (*inferred.value_info, *inferred.output)}
    variable = {value.name for value in graph.input}
    del graph.output[:]
    for number, node in enumerate(list(graph.node), 1):
        if variable.isdisjoint(node.input) and not any(a.HasField("g") for a in node.attribute):
            continue  # It is folded before the import.
        variable.update(filter(None, node.output))
        for value in filter(None, node.output):
            if value not in types or types[value].HasField("tensor_type"):
                name = f"{value} of node {node.name or number} ({node.op_type})"
                graph.node.append(onnx.helper.make_node("Identity", [value], [name]))
                graph.output.add(name=name)
