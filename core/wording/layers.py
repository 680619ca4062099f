"""A delivered model's precisions and accuracy, as the summary and the report put them."""

from collections import Counter
from collections.abc import Sequence

from trimfleet.core.precision import Accuracy, Layer, Precision
from trimfleet.core.text.units import counted, format_share
from trimfleet.core.text.user_text import listed

_MAX_NAMES = 4


def _by_arithmetic(layers: Sequence[Layer]) -> list[tuple[Precision, int]]:
    """The flops in each type, the most first."""
    flops = Counter[Precision]()
    for layer in layers:
        flops[layer.precision] += layer.flops
    return flops.most_common()


def main_precision(layers: Sequence[Layer]) -> Precision:
    """The type that does most of the arithmetic."""
    return _by_arithmetic(layers)[0][0] if layers else Precision.FLOAT32


def layers_in_words(layers: Sequence[Layer]) -> str:
    """The main type with its share, then the tasks in the others. Empty if all are float32."""
    if not any(layer.precision.narrows for layer in layers):
        return ""
    (main, flops), *others = _by_arithmetic(layers)
    count = counted(sum(layer.calls for layer in layers if layer.precision is main), "layer")
    if not others:
        return f"{main} in {count}"
    percent = 100 * flops // max(1, sum(layer.flops for layer in layers))
    said = [f"{main} in {count} ({percent}% of the arithmetic)"]
    for precision, _ in others:
        tasks = [layer.task for layer in layers if layer.precision is precision]
        said.append(f"{precision} in {listed(tasks, _MAX_NAMES)}")
    return "; ".join(said)


def accuracy_in_words(accuracy: Accuracy, max_error: float) -> str:
    samples = counted(accuracy.samples, f"{'random' if accuracy.generated else 'held-out'} sample")
    said = (
        f"relative error {format_share(accuracy.relative_error)} "
        f"(the bound is {format_share(max_error)}) on {samples}"
    )
    if accuracy.top1_agreement is None:
        return said
    return f"{said}; top-1 agreement {accuracy.top1_agreement:.1%}"
