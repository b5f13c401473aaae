"""One source as different people would have saved it."""

import ast
import re
import textwrap


def tabs(text):
    return re.sub(r"(?m)^(    )+", lambda found: "\t" * (len(found[0]) // 4), text)


def two_spaces(text):
    return tabs(text).replace("\t", "  ")


def crlf(text):
    return text.replace("\n", "\r\n")


def comments(text):
    """Columns are counted in bytes, so some text also goes before code on its line."""
    text = re.sub(r"(?m)^( +[^#\n]*[\w)\],:])$", r"\1  # Größe ½", text)
    return re.sub(r"(?<!make_block)_ptr\b(?!\()", "_größe", text)


def language_as_t(text):
    return re.sub(r"\btl\b", "T", re.sub(r"\bT\b", "TT", text))


def from_imports(text):
    names = sorted(set(re.findall(r"\btriton\.(jit|cdiv|next_power_of_2)\b", text)))
    text = re.sub(rf"\btriton\.({'|'.join(names)})\b", r"\1", text)
    text = text.replace("import triton.language as tl", "from triton import language as tl")
    bare = "import triton\n" * bool(re.search(r"(?<!from )(?<!import )\btriton\.", text))
    return text.replace("import triton\n", f"{bare}from triton import {', '.join(names)}\n")


def jit_arguments(text):
    return re.sub(r"(?m)^(@(triton\.)?jit)$", r"\1(\n    debug=False,\n)", text)


def coding_line(text):
    return f"# -*- coding: latin-1 -*-\n{text}"


def no_last_newline(text):
    return text.rstrip("\n")


def _kernels(text):
    for node in reversed(ast.parse(text).body):
        if isinstance(node, ast.FunctionDef) and "jit" in "".join(
            map(ast.unparse, node.decorator_list)
        ):
            yield node.name, slice(node.decorator_list[0].lineno - 1, node.end_lineno)


def _nested(text, head, tail=""):
    lines = text.splitlines(True)
    for name, place in _kernels(text):
        if f"{name}[" in text:
            body = textwrap.indent("".join(lines[place]), "    ")
            lines[place] = [head.format(name), body, tail.format(name)]
    return "".join(lines)


def in_if(text):
    return _nested(text, "if torch.__version__:\n")


def in_class(text):
    names = "|".join(name for name, _ in _kernels(text))
    return re.sub(rf"\b({names})\[", r"Of_\1.\1[", _nested(text, "class Of_{}:\n"))


def in_function(text):
    return _nested(text, "def make_{}():\n", "    return {0}\n\n\n{0} = make_{0}()\n")


def style(text):
    """Its line ends, its indents, its first line, whether its last one ends, and its comments."""
    indents = set(re.findall(r"(?m)^[ \t]+(?=\S)", text))
    unit, ends = min(indents, key=len), set(re.findall(r"\r?\n", text))
    is_even = not any(indent.replace(unit, "") for indent in indents)
    return ends, unit, is_even, text.splitlines()[0], text.endswith("\n"), text.count("# Größe")
