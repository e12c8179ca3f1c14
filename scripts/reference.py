"""Write docs/api/ from the docstrings: python -m scripts.reference

The pages are plain Markdown, so that they read whole in a clone. Each has a hand-written opening,
and a marked block that this script fills.
"""

import inspect
import re
from functools import cache
from pathlib import Path

import griffe

from benchmarks.pages import write_block
from setpoint import depth, losses

SOURCE = Path(__file__).parents[1] / "src"
BLOCK = "reference"
WIDTH = 100
# A name that ends in `*` stands for all of that module's public names, by alphabet.
PAGES = {
    "objective": "Objective Controller Term Report TermReport GradientView TermGradient "
    "SetpointWarning",
    "rules": "objective.Goal Hold AtMost AtLeast Weight Tune Share Uncertainty GradNorm FAMO "
    "DWA SoftAdapt ReLoBRaLo Rule Reading",
    "targets": "Target ConstantTarget RelativeTarget LinearTrajectoryTarget",
    "weighters": "PDLossWeighter PLossWeighter FixedLossWeighter LossWeighter",
    "losses": "losses.*",
    "safe": "losses.safe.*",
    "depth": "depth.*",
    "checker": "checks.*",
    "integrations": "integrations.lightning.* integrations.transformers.* "
    "integrations.trl.* integrations.torchmetrics.*",
}
# Private members, and hooks that only a framework calls.
UNLISTED = re.compile(
    r"\w+\.(_|on_)|\w+\.\w+_extra_state|ObjectiveCallback\.|ObjectiveTrainer\.(?!loss_objective)"
)
SECTION_TITLES = {"parameters": "Arguments", "attributes": "Attributes", "raises": "Raises"}


@cache
def package() -> griffe.Module:
    return griffe.load("setpoint", search_paths=[SOURCE], allow_inspection=False)


def names(page: str) -> list[str]:
    """The page's entries, as paths below `setpoint`."""
    found = []
    for name in PAGES[page].split():
        if not name.endswith("*"):
            found.append(name)
            continue
        module = name.removesuffix(".*")
        # griffe cannot read an `__all__` that is computed.
        exports = package()[module].exports or [x for x in package()[module].members if x[0] != "_"]
        members = [package()[module][str(export)] for export in exports]
        members = [member for member in members if not member.is_module]
        members.sort(key=lambda member: member.name.replace("_", "").lower())
        found += [f"{module}.{member.name}" for member in members]
    return found


def render(page: str) -> str:
    shown_elsewhere = loss_modules().values()
    return "\n\n".join(entry(name) for name in names(page) if name not in shown_elsewhere)


def entry(name: str) -> str:
    """A function, or a class with the methods and properties that it documents."""
    item = package()[name]
    calls, texts = [call(f"setpoint.{name}", item)], [description(item)]
    if module := loss_modules().get(name):
        calls.append(call(f"setpoint.{module}", package()[module]))
        texts.append(description(package()[module]))
    parts = [f"## `{item.name}`", fenced(*calls), *texts]
    for member in item.members.values() if item.is_class else ():
        if member.docstring and not UNLISTED.match(f"{item.name}.{member.name}"):
            path = f"{item.name}.{member.name}"
            parts += [f"### `{path}`", fenced(call(path, member)), description(member)]
    return "\n\n".join(filter(None, parts))


@cache
def loss_modules() -> dict[str, str]:
    """Each loss's module, by its function. Tells griffe the arguments that it gets on import."""
    found = {}
    for prefix, area in (("losses", losses), ("depth", depth)):
        for module in (x for x in vars(area).values() if hasattr(x, "function")):
            name, parameters = f"{prefix}.{module.__name__}", griffe.Parameters()
            for x in inspect.signature(module).parameters.values():
                default = None if x.default is x.empty else repr(x.default)
                kind = griffe.ParameterKind[x.kind.name.lower()]
                parameters.add(griffe.Parameter(x.name, kind=kind, default=default))
            constructor = griffe.Function("__init__", parameters=parameters)
            package()[name].final_target.set_member("__init__", constructor)
            found[f"{prefix}.{module.function.__name__}"] = name
    return found


def fenced(*calls: str) -> str:
    return "\n".join(["```py", *calls, "```"]) if any(calls) else ""


def call(path: str, item: griffe.Object) -> str:
    if item.is_attribute:
        return ""
    arguments, previous = [], None
    kinds = griffe.ParameterKind
    for parameter in item.parameters:
        if parameter.name in ("self", "cls"):
            continue
        kind = parameter.kind
        if previous is kinds.positional_only and kind is not previous:
            arguments.append("/")
        if kind is kinds.keyword_only and previous not in (kind, kinds.var_positional):
            arguments.append("*")
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(kind, "")
        default = "" if stars or parameter.default is None else f"={parameter.default}"
        # In double quotes, since ruff formats the code in Markdown too.
        arguments.append(f"{stars}{parameter.name}{default}".replace("'", '"'))
        previous = kind
    text = f"{path}({', '.join(arguments)})"
    if len(text) > WIDTH:
        text = "\n".join([f"{path}(", *(f"    {argument}," for argument in arguments), ")"])
    return text


def description(item: griffe.Object) -> str:
    if item.docstring is None:
        return ""
    sections = item.docstring.parse(
        "google", warnings=False, returns_multiple_items=False, returns_named_value=False
    )
    # A docstring's example is a fragment, and the tests run every block that is marked `python`.
    return "\n\n".join(map(section, sections)).replace("```python", "```py")


def section(part: griffe.DocstringSection) -> str:
    kind = part.kind.value
    if kind == "text":
        return part.value
    if kind == "admonition":
        return f"**{part.title}**\n\n{part.value.description}"
    if kind == "returns":
        return f"**Returns:** {one_line(part.value[0].description)}"
    rows = [
        f"- `{getattr(row, 'name', row.annotation)}`: {one_line(row.description)}"
        for row in part.value
    ]
    return "\n".join([f"**{SECTION_TITLES[kind]}**", "", *rows])


def one_line(text: str) -> str:
    return re.sub(r"\s*\n\s*", " ", text)


if __name__ == "__main__":
    for page in PAGES:
        write_block(f"api/{page}.md", BLOCK, render(page))
