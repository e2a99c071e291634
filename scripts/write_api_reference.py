"""Write docs/api.md from the docstrings of each package's `__all__`. The source is parsed, not imported."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
PACKAGES = ("ledger", "surgery", "scanner")
INTRODUCTION = """# API reference

Every public name of [`ledger`](#ledger), [`surgery`](#surgery) and [`scanner`](#scanner).
`make api-docs` writes this page from the docstrings."""
SECTION_TITLES = {"parameters": "argument", "attributes": "attribute", "raises": "raises"}
MAX_LINE_LENGTH = 110


def split_field(value: object) -> tuple[object, str]:
    """The default and the help text of a dataclass field, which `_define_option(default, help)` may define."""
    if isinstance(value, griffe.ExprCall) and str(value.function).endswith("define_option"):
        text = ast.parse(str(value.arguments[1]), mode="eval").body
        parts = text.values if isinstance(text, ast.JoinedStr) else [text]
        words = (part.value if isinstance(part, ast.Constant) else f"`{ast.unparse(part.value)}`" for part in parts)
        return value.arguments[0], "".join(words)
    return value, ""


def describe_attribute(attribute: griffe.Attribute) -> str:
    return attribute.docstring.value if attribute.docstring else split_field(attribute.value)[1]


def format_signature(name: str, parameters: list[griffe.Parameter], result: object = None) -> str:
    """A code block. tests/test_docs.py runs those that are marked `python`, so this one has the alias `python3`."""
    parts, is_keyword_only = [], False
    for parameter in parameters:
        prefix = {"var_positional": "*", "var_keyword": "**"}.get(parameter.kind.name, "")
        if parameter.kind.name == "keyword_only" and not is_keyword_only:
            parts.append("*")
        is_keyword_only |= prefix == "*" or parameter.kind.name == "keyword_only"
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        default = f" = {split_field(parameter.default)[0]}" if parameter.default and not prefix else ""
        parts += [] if parameter.name in ("self", "cls") else [f"{prefix}{parameter.name}{annotation}{default}"]
    suffix = f" -> {result}" if result else ""
    line = f"{name}({', '.join(parts)}){suffix}"
    if len(line) > MAX_LINE_LENGTH:
        line = f"{name}(\n{''.join(f'    {part},\n' for part in parts)}){suffix}"
    return f"```python3\n{line}\n```"


def format_table(title: str, rows: list[tuple[object, str]]) -> str:
    cells = ([f"`{name}`", " ".join(text.split())] for name, text in rows)
    lines = ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in cells)
    return "\n".join([f"| {title} | description |", "| --- | --- |", *lines])


def iter_docstring(item: griffe.Object) -> Iterator[str]:
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    for section in item.docstring.parse("google", **options) if item.docstring else ():
        kind = section.kind.name
        if kind == "text":
            yield section.value
        elif kind in SECTION_TITLES:
            rows = [(row.annotation if kind == "raises" else row.name, row.description) for row in section.value]
            yield format_table(SECTION_TITLES[kind], rows)
        elif kind in ("returns", "yields"):
            yield f"**{kind.title()}:** " + " ".join(row.description for row in section.value)
        elif kind == "admonition":
            is_code = section.value.kind == "example"
            yield f"```python3\n{section.value.contents}\n```" if is_code else section.value.contents
        else:
            raise ValueError(f"the docstring of {item.path} has a {kind} section, which has no format here")


def iter_function(name: str, function: griffe.Function) -> Iterator[str]:
    decorators = "".join(f"@{d.value}\n" for d in function.decorators if re.search("method$|manager$", str(d.value)))
    yield format_signature(decorators + name, list(function.parameters), function.returns)
    yield from iter_docstring(function)


def iter_class(name: str, item: griffe.Class, exported: dict[str, str]) -> Iterator[str]:
    """The members of a base class that isn't exported are listed as the class's own."""
    classes = [item, *(base for base in item.mro() if base.path not in exported)]
    members = {key: value for owner in reversed(classes) for key, value in owner.members.items()}
    if constructor := members.get("__init__"):
        yield format_signature(name, list(constructor.parameters))
    if bases := [exported[base.path] for base in item.mro() if base.path in exported]:
        yield f"A subclass of `{bases[0]}`."
    for owner in classes:
        # The mixins of `Ledger` describe the arguments that their methods share.
        yield from iter_docstring(owner) if owner is item or owner.path.startswith("ledger.api.") else ()
    yield from iter_docstring(constructor) if constructor else ()
    public = {key: value for key, value in members.items() if not key.startswith("_") and not value.is_alias}
    attributes = [
        (f"{key}: {value.annotation}" if value.annotation else key, describe_attribute(value))
        for key, value in public.items()
        if value.is_attribute and (describe_attribute(value) or key.isupper() or "property" in value.labels)
    ]
    yield from [format_table("attribute", attributes)] if attributes else ()
    methods = {key: value for key, value in sorted(public.items()) if value.is_function}
    if others := [f"`{key}`" for key, value in methods.items() if not value.docstring and value.parent is item]:
        yield f"Methods without a description: {', '.join(others)}."
    for key, value in methods.items():
        if value.docstring:
            yield f"#### `{item.name}.{key}`"
            yield from iter_function(key, value)


def iter_package(package: griffe.Module, exported: dict[str, str]) -> Iterator[str]:
    items = {name: package.members[name].final_target for name in sorted(map(str, package.exports), key=str.lower)}
    # Anchors ignore case, so a class such as `Diff` needs a heading that differs from that of `diff`.
    prefixes = {name: "class " if item.is_class else "" for name, item in items.items()}
    yield f"## `{package.name}`"
    yield package.docstring.value.split("\n\n")[0]
    yield ", ".join(f"[`{name}`](#{prefixes[name].replace(' ', '-')}{package.name}{name.lower()})" for name in items)
    for name, item in items.items():
        path = f"{package.name}.{name}"
        yield f"### {prefixes[name]}`{path}`"
        if item.is_class:
            yield from iter_class(path, item, exported)
        elif item.is_function:
            yield from iter_function(path, item)
        else:
            yield f"`{name} = {item.value}`" if len(str(item.value)) < 200 else f"`{name}: {item.annotation or '...'}`"
            yield from iter_docstring(item)


def main() -> None:
    loader = griffe.GriffeLoader(search_paths=[ROOT], allow_inspection=False)
    packages = [loader.load(name) for name in PACKAGES]
    exported = {p.members[name].final_target.path: f"{p.name}.{name}" for p in packages for name in map(str, p.exports)}
    blocks = [INTRODUCTION, *(block for package in packages for block in iter_package(package, exported))]
    (ROOT / "docs" / "api.md").write_text("\n\n".join(blocks) + "\n")


if __name__ == "__main__":
    main()
