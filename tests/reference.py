"""The command reference, from `--help`: `python -m tests.reference > docs/reference.md`."""

import typer

from tuner.cli.main import app


def sections(command, name, parent=None):
    context = command.context_class(command, parent, name, terminal_width=116, **command.context_settings)
    yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
    for each, inner in getattr(command, "commands", {}).items():
        yield from sections(inner, each, context)


def reference():
    head = "# Command reference\n\n`make docs` writes this page from `--help`.\n"
    return "\n".join([head, *sections(typer.main.get_command(app), "spectune")])


if __name__ == "__main__":
    print(reference(), end="")
