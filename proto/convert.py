"""Converts between `core`'s types and the messages that mirror them, field for field by name."""

from typing import Any, TypeVar

import msgspec
from google.protobuf.descriptor import Descriptor, EnumDescriptor
from google.protobuf.message import Message

from trimfleet.core.errors import BadInputError

M = TypeVar("M", bound=Message)
T = TypeVar("T")


def _prefix(enum: EnumDescriptor) -> str:
    return str(enum.values[0].name).removesuffix("UNSPECIFIED")


def _is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _outgoing(values: dict[str, Any], descriptor: Descriptor) -> dict[str, Any]:
    for name, value in values.items():
        field: Any = descriptor.fields_by_name[name]
        if value is None or _is_map(field):
            continue
        if field.enum_type:
            values[name] = _prefix(field.enum_type) + value.upper()
        elif field.message_type:
            for inner in value if field.is_repeated else [value]:
                _outgoing(inner, field.message_type)
    return values


def message(kind: type[M], **fields: object) -> M:
    """A message whose fields may be given as `core` types."""
    descriptor: Any = kind.DESCRIPTOR
    return kind(**_outgoing(msgspec.to_builtins(fields, builtin_types=(bytes,)), descriptor))


def _incoming(source: Any) -> dict[str, Any]:
    values = {}
    for field in source.DESCRIPTOR.fields:
        if field.has_presence and not source.HasField(field.name):
            continue
        value = getattr(source, field.name)
        if _is_map(field):
            value = dict(value)
        elif field.enum_type:
            if not (known := field.enum_type.values_by_number.get(value)):
                raise BadInputError(
                    f"bad {source.DESCRIPTOR.name}: `{field.name}` is {value}, which this "
                    "trimfleet does not know. If the other side is newer, upgrade this one."
                )
            value = known.name.removeprefix(_prefix(field.enum_type)).lower()
        elif field.message_type:
            value = [_incoming(inner) for inner in value] if field.is_repeated else _incoming(value)
        elif field.is_repeated:
            value = list(value)
        values[field.name] = value
    return values


def parse(source: Message, kind: type[T]) -> T:
    try:
        return msgspec.convert(_incoming(source), kind)
    except msgspec.ValidationError as error:
        raise BadInputError(f"bad {source.DESCRIPTOR.name}: {error}") from None
