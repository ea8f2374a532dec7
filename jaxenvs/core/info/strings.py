"""Strings as int32 codes, so that they can travel in arrays.

A code is a hash of its string, so it is the same in every batch, process and run. Turning a code
back into text needs this process to have met the string.
"""

import zlib

from jaxenvs.core.errors import UsageError

_STRINGS: dict[int, str] = {0: ""}


def encode(text: str) -> int:
    """The code of `text`. Raises `UsageError` in the rare case that another string has it."""
    code = zlib.crc32(text.encode(errors="surrogatepass")) & 0x7FFFFFFF
    owner = _STRINGS.setdefault(code, str(text))
    if owner != text:
        raise UsageError(f"The strings {text!r} and {owner!r} share a code. Rename one of them.")
    return code


def decode(code: int) -> str:
    """The string that has this code."""
    if code not in _STRINGS:
        raise UsageError(
            f"This process has met no string with the code {code}. Call to_list() in the "
            "process that made the info, and pass the result on."
        )
    return _STRINGS[code]
