"""Runs a native model with other versions of its kernels, to check and to time those."""

import ctypes
from collections.abc import Mapping

from trimfleet.runtime.native import Internals, NativeModel, Plan, function_of


class _Call(ctypes.Structure):
    """`struct call` of c/plan.h."""

    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("operand_count", ctypes.c_int),
        ("operands", ctypes.c_void_p),
        ("unless", ctypes.c_size_t),
    )


class VersionedModel(NativeModel):
    """A model that has versions, with a plan of its own whose kernels can be exchanged.

    It shares the library and the weights of the `model` that it is made from. One thread uses it.
    """

    def __init__(self, model: NativeModel, threads: int) -> None:
        self._calls = (_Call * model._plan.call_count)()
        ctypes.memmove(self._calls, model._plan.calls, ctypes.sizeof(self._calls))
        plan = Plan.from_buffer_copy(model._plan)
        plan.calls = ctypes.addressof(self._calls)
        super().__init__(model.manifest, model._library, model._weights, threads, plan=plan)
        self._own = [
            (name, self._calls[n].kernel) for n, name in enumerate(Internals(self).call_names)
        ]
        self._version = function_of(
            self._library, "trimfleet_version_1", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        )

    def use(self, versions: Mapping[str, int]) -> None:
        """Later runs take these versions, by symbol. Every other call runs its own kernel."""
        for call, (symbol, own) in enumerate(self._own):
            version = versions.get(symbol, 0)
            if not (kernel := self._version(call, version) if version else own):
                raise LookupError(f"{symbol} has no version {version}")
            self._calls[call].kernel = kernel
