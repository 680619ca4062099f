"""Makes model.onnx: the source, with a custom operator of ours in the place of each region."""

from collections.abc import Container, Iterable, Sequence

import onnx

from trimfleet.compiler.graph.importer import REGION_DOMAIN
from trimfleet.compiler.graph.source import set_sizes
from trimfleet.compiler.graph.support import nodes_of
from trimfleet.compiler.partition.graph import type_of, value_of
from trimfleet.core.manifest import PRODUCER, WEIGHTS, WEIGHTS_OFFSET, Port

# Old enough for every ONNX Runtime that can load the library. The file has no standard operator.
_IR_VERSION, _OPSET = 8, 17


def _fixed(value: onnx.ValueInfoProto, port: Port) -> onnx.ValueInfoProto:
    """With the type and the sizes that were tuned for, and with its other metadata."""
    fixed = onnx.ValueInfoProto()
    fixed.CopyFrom(value)
    fixed.type.tensor_type.elem_type = type_of(port.shape, port.dtype).tensor_type.elem_type
    set_sizes(fixed.type.tensor_type, port.shape)
    return fixed


def _describe(model: onnx.ModelProto, source: onnx.ModelProto) -> None:
    """Gives it the source's metadata."""
    model.domain, model.model_version = source.domain, source.model_version
    model.doc_string, model.graph.doc_string = source.doc_string, source.graph.doc_string
    model.metadata_props.extend(source.metadata_props)


def _without_nodes(
    inputs: Iterable[onnx.ValueInfoProto], outputs: Iterable[onnx.ValueInfoProto], name: str
) -> onnx.ModelProto:
    graph = onnx.GraphProto(name=name or "model", input=inputs, output=outputs)
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    return onnx.ModelProto(ir_version=_IR_VERSION, graph=graph, opset_import=opsets)


def interface_of(source: onnx.ModelProto) -> onnx.ModelProto:
    """A model without nodes, which has all that callers can see of the source."""
    graph = source.graph
    _describe(model := _without_nodes(graph.input, graph.output, graph.name), source)
    return model


def fix_outputs(interface: onnx.ModelProto, ports: Sequence[Port]) -> None:
    for output, port in zip(interface.graph.output, ports, strict=True):
        output.CopyFrom(_fixed(output, port))


def bare_interface(inputs: Sequence[Port], outputs: Sequence[Port]) -> onnx.ModelProto:
    return _without_nodes(map(value_of, inputs), map(value_of, outputs), "")


def _unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def add_only_node(interface: onnx.ModelProto, entry: str) -> None:
    """One that computes all the outputs."""
    graph = interface.graph
    inputs = [each.name for each in graph.input]
    taken = {each.name for each in (*graph.input, *graph.output)}
    results: list[str] = []
    for number, output in enumerate(graph.output):
        is_new = output.name not in (*inputs, *results)  # A name can be given a value only once.
        results.append(output.name if is_new else _unused(f"trimfleet.unused{number}", taken))
    graph.node.append(onnx.helper.make_node(entry, inputs, results, domain=REGION_DOMAIN))


def restore(model: onnx.ModelProto, source: onnx.ModelProto, ports: Iterable[Port]) -> None:
    """Gives a model that was cut from the source its metadata, and the types of its values.

    `ports` are the regions' outputs, whose sizes ONNX Runtime could not infer.
    """
    _describe(model, source)
    graph, fixed = model.graph, {port.name: port for port in ports}
    for output in graph.output:
        if output.name in fixed:
            output.CopyFrom(_fixed(output, fixed[output.name]))
    inner = {name for node in graph.node for name in node.output} - {o.name for o in graph.output}
    declared = {value.name: value for value in source.graph.value_info}
    declared |= {name: value_of(port) for name, port in fixed.items()}
    graph.value_info.extend(value for name, value in declared.items() if name in inner)


def refer_to_weights(tensor: onnx.TensorProto, offset: int, size: int) -> None:
    """They stay in their own file, which ONNX Runtime maps."""
    del tensor.external_data[:]
    tensor.data_location = onnx.TensorProto.EXTERNAL
    place = {"location": WEIGHTS, "offset": WEIGHTS_OFFSET + offset, "length": size}
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))


def bind(model: onnx.ModelProto, domain: str, weight_bytes: int, weights_crc: int = -1) -> None:
    """Makes the regions' nodes operators of the library's `domain`, and gives them its weights.

    The first compares the weights with their checksum, unless that is -1.
    """
    graph, model.producer_name, model.producer_version = model.graph, PRODUCER, ""
    regions = [node for node in graph.node if node.domain == REGION_DOMAIN]
    if not regions:
        return
    taken = {name for node in nodes_of(graph) for name in (*node.input, *node.output)}
    name = _unused("trimfleet.weights", taken | {value.name for value in graph.input})
    weights = graph.initializer.add(
        name=name, data_type=onnx.TensorProto.UINT8, dims=[weight_bytes]
    )
    if weight_bytes:
        refer_to_weights(weights, 0, weight_bytes)
    for node in regions:
        node.domain = domain
        node.input.append(name)
        crc = weights_crc if node is regions[0] else -1
        node.attribute.append(onnx.helper.make_attribute("weights_crc", crc))
    model.opset_import.add(domain=domain, version=1)
