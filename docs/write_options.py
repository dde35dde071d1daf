"""Writes options.md from the options' schema. A test fails while that page is out of date."""

from collections import defaultdict
from pathlib import Path

from packtrain.cli.arguments import flags_of
from packtrain.cli.main import COMMANDS
from packtrain.cli.plan import OwnPlanOptions
from packtrain.config.base import flag
from packtrain.config.trl import ADVICE
from packtrain.methods.registry import METHODS

HEAD = """# Options

Generated from the schema by `python docs/write_options.py`.

An option is a flag, a key in the TOML file of `--config`, and in Python a keyword argument. Underscores work as well as
hyphens. A switch is given as `--fp8`, and turned off as `--cuda-graphs false` or `--no-cuda-graphs`.
"""
TRAINING = tuple(METHODS)


def table(*rows):
    head, *body = ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)
    return "\n".join([head, "| --- " * len(rows[0]) + "|", *body])


def commands(names):
    if set(TRAINING) <= set(names):
        names = ["training", *(name for name in names if name not in TRAINING)]
    return ", ".join(names)


def page():
    groups = defaultdict(lambda: defaultdict(list))
    for name, command in COMMANDS.items():
        for each in flags_of(OwnPlanOptions if name == "plan" else command.options):
            value = "" if each.value == "BOOL" else " " + each.value.strip("{}").replace(",", "|")
            groups[each.group][f"`{flag(each.key)}{value}`", each.text].append(name)
    parts = [HEAD, table(("Command", "Does"), *((f"`{name}`", each.summary) for name, each in COMMANDS.items()))]
    parts.append('\nBelow, "training" stands for every command that trains. `plan` also takes its method\'s options.')
    for title, options in groups.items():
        rows = ((*option, commands(names)) for option, names in sorted(options.items(), key=in_order(options)))
        parts += [f"\n## {title[0].upper()}{title[1:]}\n", table(("Option", "Meaning", "Commands"), *rows)]
    advice = ((", ".join(f"`{name}`" for name in names.split()), text) for names, text in ADVICE.items())
    parts += ["\n## TRL's other options\n", table(("In TRL", "Here"), *advice)]
    return "\n".join(parts) + "\n"


def in_order(options):
    """An option whose meaning depends on the command keeps its rows together."""
    names = [option.split()[0] for option, _ in options]
    return lambda entry: names.index(entry[0][0].split()[0])


if __name__ == "__main__":
    Path(__file__).with_name("options.md").write_text(page())
