"""Rewrites the typed graph: finds integer products, norms, GELU and attention."""

import functools

from trimfleet.compiler.patterns import attention, norms, quantised, requantising, siblings
from trimfleet.compiler.patterns.rewriting import Graph


def apply_patterns(graph: Graph, *, typed: bool) -> None:
    """In place. Only a target with `typed` kernels has those that most patterns make."""
    graph.rewrite(norms.layer_norm)
    graph.rewrite(norms.gelu)
    if not typed:
        return
    for rule in (
        norms.rms_norm,
        attention.unflattened_softmax,
        quantised.marked_bfloat16,
        quantised.extremes(),
        quantised.kept_in_integers,
        requantising.requantised,
        requantising.dequantised_for_each_step,
        requantising.dequantised,
        attention.fused_attention,
    ):
        graph.rewrite(rule)
    graph.rewrite(siblings.merged_products(graph))


def apply_gpu_patterns(graph: Graph, widest_head: int) -> None:
    """The further ones that our GPU sketches have kernels for."""
    graph.rewrite(norms.rms_norm)
    graph.rewrite(attention.unflattened_softmax)
    graph.rewrite(functools.partial(attention.fused_attention, widest_head=widest_head))
    graph.rewrite(siblings.merged_products(graph))
