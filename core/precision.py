"""The types in which a model's layers multiply, and the error that narrow ones bring.

A layer is a convolution or a matmul with constant weights.
"""

from enum import StrEnum, auto

from msgspec import Struct

DEFAULT_MAX_ERROR = 0.02
_USELESS_ERROR = 1e3


def capped(error: float) -> float:
    """A relative error that JSON can hold, which has no infinity and no NaN."""
    return error if error < _USELESS_ERROR else _USELESS_ERROR


class Precision(StrEnum):
    """The type in which layers multiply, or a way to choose it.

    `OWN` keeps the model's own types. `AUTO` takes the fastest within the error bound.
    `FLOAT16` and `TF32` are for GPUs, and `INT8` and `AUTO` for CPUs.
    """

    OWN = auto()
    FLOAT32 = auto()
    BFLOAT16 = auto()
    INT8 = auto()
    AUTO = auto()
    FLOAT16 = auto()
    TF32 = auto()

    @property
    def narrows(self) -> bool:
        """Whether it allows a type narrower than float32, on either kind of device."""
        return self not in (Precision.OWN, Precision.FLOAT32)


TENSOR_CORE_TYPES = (Precision.TF32, Precision.FLOAT16, Precision.BFLOAT16)


class Narrowing(Struct, frozen=True):
    """The layers of a float model that take a narrow type, the least harmful first.

    A layer goes by the name of its result. One in `bfloat16` may still get a float32 kernel, if
    that is faster.
    """

    int8: tuple[str, ...] = ()
    bfloat16: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.int8 or self.bfloat16)


class Offer(Struct, frozen=True):
    """A narrowing that ONNX Runtime's simulation found to keep the error bound.

    `precision` is the type that was tried for every layer, and `error_of_all` the error that this
    gave. With the margin for new inputs, that needs a bound of `bound_for_all`. `widened` are the
    layers that went back to a wider type.
    """

    precision: Precision
    narrowing: Narrowing
    error_of_all: float
    widened: tuple[str, ...] = ()
    bound_for_all: float = 0.0


class Layer(Struct, frozen=True):
    """A task that multiplies, with the type that its chosen kernel does that in.

    `flops` are those of all its calls.
    """

    task: str
    precision: Precision
    calls: int
    flops: int


class Accuracy(Struct, frozen=True):
    """A tuned model's error against its source, on samples that calibration did not see.

    On a GPU there is one sample, which is the check's first.

    `relative_error` is the relative RMS error of the worst float output. `top1_agreement` is the
    share of rows whose largest score is the same, if an output looks like a classifier's.
    """

    relative_error: float
    samples: int
    top1_agreement: float | None = None
    generated: bool = False
    """Whether the samples are random numbers, since the user gave none."""
    within_tolerance: bool = False
    """On a GPU: whether every value keeps its type's tolerance, with no allowance for rounding."""
