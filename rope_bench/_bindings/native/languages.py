"""Which files hold a compiled kernel. The parent process asks too, so this needs no torch."""

import re

# As a compiler's -x takes them. A library is compiled already.
LIBRARY = "so"
_BY_SUFFIX = {"c": "c", "cc": "c++", "cpp": "c++", "cxx": "c++", "cu": "cu", "so": LIBRARY}


def language_of(file: str) -> str | None:
    _, dot, suffix = re.sub(r"\.so(\.\d+)+$", ".so", file.lower()).rpartition(".")
    return _BY_SUFFIX.get(suffix) if dot else None
