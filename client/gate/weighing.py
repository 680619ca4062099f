"""Counts the arithmetic and the memory traffic of a tuned model, and of a step in torch."""

from collections.abc import Callable, Mapping
from typing import Any

from trimfleet.client.gate.interference import Weight
from trimfleet.core.manifest import batch_of
from trimfleet.core.run_sizes import batch_range


def weigh_model(model: Any, inputs: Mapping[str, Any]) -> Weight:
    """Operators without a sketch are not counted.

    With ranges, a kernel counts as at the sizes that it was tuned for. That suffices, since a gate
    fits its model on one set of inputs.
    """
    known = {kernel["symbol"]: kernel for kernel in model.manifest.kernels}
    called = [known[symbol] for symbol, _ in model.timed_calls(inputs) if symbol in known]
    moved = sum(kernel["weight_bytes"] + kernel["activation_bytes"] for kernel in called)
    first = batch_range(model.manifest) and model.manifest.inputs[0].name
    batch = len(inputs[first]) if first else batch_of(model.manifest)
    return Weight(sum(kernel["flops"] for kernel in called), moved, batch)


def weigh_step(step: Callable[[int], object], batch: int) -> Weight:
    """Runs it once."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves
    from torch.utils.flop_counter import FlopCounterMode

    moved = 0

    class Traffic(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(
            self, operator: Any, _: object, args: Any = (), kwargs: Any = None
        ) -> Any:
            nonlocal moved
            result = operator(*args, **kwargs or {})
            tensors = (
                x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)
            )
            moved += (
                0
                if getattr(operator, "is_view", False)
                else sum(x.numel() * x.element_size() for x in tensors)
            )
            return result

    with FlopCounterMode(display=False) as counter, Traffic():
        step(batch)
    return Weight(counter.get_total_flops(), moved, batch)
