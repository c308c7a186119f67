"""Turn on the one log line that gives delegated node counts. LiteRT has no public switch.

The switch is a local symbol, out of `dlsym`'s reach, so its address is read from the library's
symbol table and anchored to a symbol that the library does export.
"""

import ctypes
import struct
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

SEVERITY = b"_ZN6tflite16logging_internal13MinimalLogger21minimum_log_severity_E"
_VERBOSE, _INFO = 0, 1
_Symbols = Iterator[tuple[bytes, int, bool]]  # name, address in the file, exported


def elf_symbols(data: memoryview) -> _Symbols:
    (start,) = struct.unpack_from("<Q", data, 40)
    size, count = struct.unpack_from("<2H", data, 58)
    sections = [struct.unpack_from("<4xI16xQQI", data, start + i * size) for i in range(count)]
    for kind, offset, length, link in sections:
        if kind == 2:  # SHT_SYMTAB
            _, names_at, names_length, _ = sections[link]
            names = bytes(data[names_at : names_at + names_length])
            table = data[offset : offset + length]
            for name, info, _, section, value, _ in struct.iter_unpack("<IBBHQQ", table):
                if section:
                    is_global_function = info == 0x12
                    yield names[name : names.index(0, name)], value, is_global_function


def macho_symbols(data: memoryview) -> _Symbols:
    at = 32
    for _ in range(struct.unpack_from("<I", data, 16)[0]):
        command, size = struct.unpack_from("<2I", data, at)
        if command == 2:  # LC_SYMTAB
            offset, count, names_at, names_length = struct.unpack_from("<4I", data, at + 8)
            names = bytes(data[names_at : names_at + names_length])
            table = data[offset : offset + 16 * count]
            for name, kind, _, _, value in struct.iter_unpack("<IBBHQ", table):
                if kind & 0xEE == 0x0E:  # defined in a section, and no debugger's entry
                    yield names[name + 1 : names.index(0, name + 1)], value, kind == 0x0F
        at += size


def find_switch(symbols: _Symbols) -> tuple[str, int] | None:
    """An exported symbol, and the switch's distance from it."""
    anchor = switch = None
    for name, address, exported in symbols:
        if name == SEVERITY:
            switch = address
        elif exported:
            anchor = name.decode(), address
        if anchor and switch:
            return anchor[0], switch - anchor[1]
    return None


@cache
def enable_verbose_logging() -> bool:
    """Whether it worked. If not, the node counts stay unknown."""
    import ai_edge_litert

    mac = sys.platform == "darwin"
    path = Path(ai_edge_litert.__file__).with_name(
        "libpywrap_litert_common" + (".dylib" if mac else ".so")
    )
    try:
        data = np.memmap(path, np.uint8, mode="r").data
        found = find_switch((macho_symbols if mac else elf_symbols)(data))
        if not found:
            return False
        anchor = ctypes.cast(ctypes.CDLL(str(path))[found[0]], ctypes.c_void_p).value
    except (OSError, ValueError, IndexError, AttributeError, struct.error):
        return False
    severity = ctypes.c_int32.from_address((anchor or 0) + found[1])
    if severity.value != _INFO:  # not the variable that we expect: leave it alone
        return False
    severity.value = _VERBOSE
    return True
