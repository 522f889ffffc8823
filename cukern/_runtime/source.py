"""Assembles a kernel and its headers into one text.

Compile caches key on that text, so an edited header can never bring back a stale binary.
"""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel has the folder inside the package, and a checkout beside it.
ROOT = next(f / "cuda_src" for f in (_PACKAGE, _PACKAGE.parent) if (f / "cuda_src").is_dir())

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


@cache
def read(name: str) -> str:
    return (ROOT / name).read_text(encoding="utf-8").replace("#pragma once", "")


def assemble(text: str, substitutes: Mapping[str, str] | None = None) -> str:
    """`text` with each header in place of its first `#include`, or the header's substitute."""
    seen = set()

    def expand(name: str, text: str) -> str:
        def include(match: re.Match[str]) -> str:
            header = (substitutes or {}).get(match[1], match[1])
            if header in seen:
                return ""
            seen.add(header)
            next_line = text.count("\n", 0, match.start()) + 2
            return f'{expand(header, read(header))}#line {next_line} "{name}"'

        return f'#line 1 "{name}"\n{_INCLUDE.sub(include, text)}'

    return expand("generated.cu", text)
