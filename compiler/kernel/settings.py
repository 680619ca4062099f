"""Settings: integers that a kernel reads from a table in its object file, when it runs.

Candidates that differ only in their settings have the same machine code. So one's object file
becomes another's when its table is rewritten, and nothing needs compiling.
"""

import struct
from collections.abc import Sequence
from typing import Any

from tvm import tirx
from tvm.ir import StringImm

_READER = "trimfleet_setting"
_ATTRIBUTE = "trimfleet.settings"
_MARKER = b"trimfleet's settings follow:"
"""The table begins with this, which fills a whole number of int32."""

# The load is volatile, or LLVM would compile the table's values into the code.
_LLVM = """
@settings = internal constant [{count} x i32] [{words}]
define i32 @{reader}(i32 %index) {{
  %values = getelementptr i8, ptr @settings, i32 {skipped}
  %place = getelementptr i32, ptr %values, i32 %index
  %value = load volatile i32, ptr %place
  ret i32 %value
}}
"""


def read(index: int) -> Any:
    return tirx.call_extern("int32", _READER, tirx.const(index, "int32"))


def _table(values: Sequence[int]) -> bytes:
    return _MARKER + struct.pack(f"<{len(values)}i", *values)


def attached(function: Any, values: Sequence[int]) -> Any:
    """The TIR function, with a table of the values that it `read`s."""
    if not values:
        return function
    words = [f"i32 {word}" for (word,) in struct.iter_unpack("<i", _table(values))]
    llvm = _LLVM.format(
        count=len(words), words=", ".join(words), reader=_READER, skipped=len(_MARKER)
    )
    body = tirx.AttrStmt(0, "pragma_import_llvm", StringImm(llvm), function.body)
    return function.with_body(body).with_attr(_ATTRIBUTE, list(values))


def detached(function: Any) -> tuple[Any, list[int]]:
    """Undoes `attached`."""
    if _ATTRIBUTE not in function.attrs:
        return function, []
    values = [int(value) for value in function.attrs[_ATTRIBUTE]]
    return function.with_body(function.body.body).without_attr(_ATTRIBUTE), values


def rewritten(object_file: bytes, values: Sequence[int]) -> bytes:
    """The object file with these values in its table, which must hold as many."""
    if not values:
        return object_file
    table, start = _table(values), object_file.index(_MARKER)
    return object_file[:start] + table + object_file[start + len(table) :]
