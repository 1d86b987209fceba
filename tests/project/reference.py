"""Makes docs/reference.md from the public names' signatures and docstrings: `make reference`."""

import functools
import inspect
import itertools
import re
import textwrap
from pathlib import Path

from lattice.semirings import Semiring
from tests.releases.samples import public

PAGE = Path(__file__).parents[2] / "docs/reference.md"
INTRODUCTION = """# Reference

Every public name, from its docstring. `make reference` writes this page. The
[glossary](glossary.md) explains the words, and the letters in shapes. The examples assume
`import lattice, torch`, and the names of their own module.
"""


def entries():
    """Yield the full name and the value of each public name, and of each one's own members."""
    for name, value in public():
        yield name, value
        is_semiring = isinstance(value, type) and issubclass(value, Semiring)
        for member, each in vars(value).items() if isinstance(value, type) else []:
            is_method = inspect.isroutine(each) or isinstance(each, property)
            is_attribute = isinstance(each, functools.cached_property) and not each.__doc__
            if is_attribute and f"\n    {member}: " in docstring(value):
                continue
            if is_method and member[0] != "_" and member != "forward" and not is_semiring:
                yield f"{name}.{member}", getattr(value, member)


def docstring(value):
    """Return the text that `value` itself has: neither a base class's nor a dataclass's default."""
    text = vars(value).get("__doc__") if isinstance(value, type) else value.__doc__
    is_made_up = isinstance(value, type) and (text or "").startswith(f"{value.__name__}(")
    return "" if is_made_up else inspect.cleandoc(text or "")


def call(name, function):
    """Return how `function` is called, without annotations."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # A property, or an exception.
        return name
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    text = re.sub(r"<object object at \w+>", "...", name + str(inspect.Signature(bare)))
    return textwrap.fill(text, 96, subsequent_indent="    ")


def markdown(paragraph):
    if paragraph.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    heading, _, body = paragraph.partition("\n")
    if heading not in ("Args:", "Attributes:"):
        return paragraph
    items = re.sub(r"(?m)^    (\w+):", r"- `\1`:", body).replace("\n        ", "\n  ")
    return items if heading == "Args:" else f"{heading}\n\n{items}"


def section(name, value):
    short = name.removeprefix("lattice.")
    level = "####" if "." in getattr(getattr(value, "fget", value), "__qualname__", "") else "###"
    calls = [call(name.rpartition(".")[2], value)]
    if isinstance(value, type) and "forward" in dir(value):
        calls.append(call("forward", value.forward))
    parts = [f"{level} `{short}`"]
    if "(" in calls[0] and not (isinstance(value, type) and calls[0].endswith("()")):
        parts.append("```text\n" + "\n".join(calls) + "\n```")
    return "\n\n".join([*parts, *map(markdown, docstring(value).split("\n\n"))])


def make_page():
    modules = {name: name.rpartition(".")[0] for name, _ in public()}

    def module_of(entry):
        return modules.get(entry[0]) or modules[entry[0].rpartition(".")[0]]

    parts = [INTRODUCTION.strip()]
    for module, group in itertools.groupby(sorted(entries(), key=module_of), module_of):
        parts += [f"## `{module}`", *itertools.starmap(section, group)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(make_page())
