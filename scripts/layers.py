#!/usr/bin/env python3
"""Fails if a folder of a crate uses one that is not to its right.

usage: scripts/layers.py CRATE LAYER...
Folders in one layer, such as `webhook,autoscale`, may not use each other. No folder may use
the crate's root or a file there, so a re-export cannot hide a dependency.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Comments, literals and visibilities match without the group, and so are dropped.
TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?\*/|[bc]?r(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'"""
    r"|pub\s*\((?:crate|super|self|in [^)]*)\)|(\w+|::|\S)",
    re.DOTALL,
)


def starts_path(token: str, following: str) -> bool:
    return token in ("crate", "super") or (token, following) == ("self", "::")


def resolve(tokens: list[str], at: int, path: list[str]) -> Iterator[list[str]]:
    """Yields the absolute path, or each path of a `{...}` group, that starts at `at`."""
    if tokens[at] == "{":
        depth = 0
        for index in range(at, len(tokens)):
            depth += {"{": 1, "}": -1}.get(tokens[index], 0)
            if depth == 0:
                return
            if depth == 1 and tokens[index] in ("{", ",") and tokens[index + 1] != "}":
                yield from resolve(tokens, index + 1, path)
    path = {"crate": [], "self": path, "super": path[:-1]}.get(tokens[at], [*path, tokens[at]])
    yield from resolve(tokens, at + 2, path) if tokens[at + 1] == "::" else [path]


def used(source: str, module: list[str]) -> list[str]:
    """The items at the crate's root that a module's paths go through.

    >>> used("use crate::{a::{X, Y}, b::Z,}; pub(crate) fn f() { crate::c::g() }", ["m"])
    ['a', 'b', 'c']
    >>> used("use super::{x, super::a}; mod t { use super::super::y; } use super::z;", ["m", "n"])
    ['a', 'm']
    >>> used("use crate::Exported; use super::*; use crate as root; // crate::no", ["m"])
    ['*', 'Exported', 'the root']
    """
    tokens = ["", *(match[2] for match in TOKEN.finditer(source) if match[2]), ""]
    found: set[str] = set()
    blocks: list[list[str]] = [module]
    group_end = 0  # `resolve` has already covered the paths within a `use` group.
    for at, token in enumerate(tokens[:-1]):
        if token == "{":
            blocks.append(blocks[-1] + ([tokens[at - 1]] if tokens[at - 2] == "mod" else []))
        elif token == "}":
            blocks.pop()
        elif at > group_end and tokens[at - 1] != "::" and starts_path(token, tokens[at + 1]):
            paths = resolve(tokens, at, blocks[-1])
            found.update(path[0] if path else "the root" for path in paths)
        if tokens[at : at + 2] == ["::", "{"]:
            group_end = tokens.index(";", at)
    return sorted(found)


def mistakes(root: Path, layers: list[str]) -> Iterator[str]:
    rank = {folder: at for at, layer in enumerate(layers) for folder in layer.split(",")}
    yield from (f"{root / name} does not exist" for name in rank if not (root / name).is_dir())
    for file in sorted(root.rglob("*.rs")):
        module = [part for part in file.relative_to(root).with_suffix("").parts if part != "mod"]
        if (own := module[0]) in rank:
            for name in used(file.read_text(), module):
                if name != own and rank.get(name, -1) <= rank[own]:
                    yield f"{file} uses `{name}`, which is not a folder to the right of `{own}`"
        elif file.parent != root:
            yield f"{file} is in no layer"


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    sys.exit("\n".join(mistakes(Path(sys.argv[1]) / "src", sys.argv[2:])) or None)
