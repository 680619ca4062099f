"""A model's inputs as it declares them, and how a given shape is checked against them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from trimfleet.core.errors import BadInputError
from trimfleet.core.text.size_text import Dim, Size, Sum
from trimfleet.core.text.units import format_shape

if TYPE_CHECKING:
    import onnx

T = TypeVar("T")
Shape = tuple[int, ...]
UNNAMED = "?"
_MAX_LISTED = 20


@dataclass(frozen=True)
class Input:
    """One input, as the model declares it.

    A size is a number or a name. Without `sizes`, it takes any rank.
    """

    name: str
    sizes: tuple[int | str, ...] | None
    dtype: str

    @property
    def is_fixed(self) -> bool:
        return self.sizes is not None and all(isinstance(size, int) for size in self.sizes)

    @property
    def shape_in_words(self) -> str:
        """Names would run together in the form 1x3."""
        if self.sizes is None:
            return "unknown"
        return format_shape(self.sizes) if self.is_fixed else f"[{','.join(map(str, self.sizes))}]"

    def named(self, shape: Sequence[T]) -> list[tuple[str, T]]:
        """The value that `shape` gives each named size."""
        pairs = zip(self.sizes or (), shape, strict=False)
        return [(size, n) for size, n in pairs if isinstance(size, str) and size != UNNAMED]

    def fits(self, shape: Sequence[object]) -> bool:
        return self.sizes is None or (
            len(shape) == len(self.sizes)
            and all(isinstance(a, str) or a == b for a, b in zip(self.sizes, shape, strict=True))
        )


def declared_sizes(tensor: "onnx.TypeProto.Tensor") -> tuple[int | str, ...] | None:
    """A number or a name for each axis; None if not even the rank is declared."""
    if not tensor.HasField("shape"):
        return None
    return tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or UNNAMED
        for d in tensor.shape.dim
    )


def symbols_of(inputs: Sequence[Input]) -> list[str]:
    sizes = (size for each in inputs for size in each.sizes or ())
    return list(dict.fromkeys(s for s in sizes if isinstance(s, str) and s != UNNAMED))


def values_by_symbol(
    inputs: Sequence[Input], shapes: Mapping[str, Sequence[T]]
) -> dict[str, set[T]]:
    """The values that these shapes give each named size."""
    found = defaultdict[str, set[T]](set)
    for each in inputs:
        for symbol, size in each.named(shapes.get(each.name, ())):
            found[symbol].add(size)
    return dict(found)


def unambiguous(values: Mapping[str, set[T]]) -> dict[str, T]:
    """Exporters reuse a name for sizes that differ. That is allowed, but settles nothing."""
    return {symbol: next(iter(sizes)) for symbol, sizes in values.items() if len(sizes) == 1}


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return f"{names[:_MAX_LISTED]}{more}"


def require_inputs(names: list[str], shapes: Iterable[str]) -> None:
    """Raises unless every shape is for one of the inputs with these `names`."""
    for name in shapes:
        if name not in names:
            raise BadInputError(f"--shape names {name!r}, but the inputs are {_some(names)}")


def require_known(inputs: Sequence[Input], shapes: Sequence[str], dims: Sequence[str]) -> None:
    require_inputs(list(dict.fromkeys(each.name for each in inputs)), shapes)
    symbols = symbols_of(inputs)
    for name in dims:
        if name not in symbols:
            known = f"the named sizes are {_some(symbols)}"
            raise BadInputError(
                f"--dim names {name!r}, but {known if symbols else 'no input has a named size'}"
            )


def as_flag(each: Input, shape: tuple[Size, ...]) -> str:
    return f"--shape {each.name}={format_shape(shape)}"


def as_sample(each: Input, shape: Shape) -> str:
    return f"the sample of {each.name!r}, which is {format_shape(shape)}"


def require_fit(each: Input, shape: tuple[Size, ...], origin: str, dims: Mapping[str, Dim]) -> None:
    """Raises unless `shape` agrees with the model and with `dims`. `origin` names it in errors."""
    if not each.fits(shape):
        raise BadInputError(
            f"{origin} does not fit the model's {each.shape_in_words}. "
            "Only symbolic sizes can be chosen."
        )
    for symbol, size in each.named(shape):
        dim = dims.get(symbol, size)
        if dim != size and not isinstance(dim, Sum):
            raise BadInputError(
                f"--dim {symbol}={dim} conflicts with {origin} where {symbol} is {size}. Give "
                "only one of them."
            )
