"""Read a vLLM release's `SpeculativeConfig` from its source, without importing vLLM."""

import ast
import contextlib
import typing
from typing import Annotated, Any, Literal

import pydantic

_PLAIN = {
    "Literal": Literal,
    "Any": Any,
    **{kind.__name__: kind for kind in (int, float, bool, str, list, tuple, dict)},
}


class _Names(dict):
    """A type from another module of vLLM counts as anything."""

    def __missing__(self, name):
        return Any


class SpeculativeSource:
    def __init__(self, text):
        self._names = _Names(_PLAIN)
        module = ast.parse(text)
        for node in module.body:
            if isinstance(node, ast.Assign) and ast.unparse(node.value).startswith("Literal["):
                self._names[node.targets[0].id] = self._type(node.value)
        config = next(node for node in module.body if getattr(node, "name", None) == "SpeculativeConfig")
        fields = [node for node in config.body if isinstance(node, ast.AnnAssign)]
        self.keys = {
            node.target.id: self._field(node)
            for node in fields
            if "init=False" not in ast.unparse(node) and "SkipValidation" not in ast.unparse(node)
        }

    def choices(self, literal):
        return set(typing.get_args(self._names[literal]))

    def validate(self, config):
        """Raise unless each key is a field, with a value of its type and within its bounds."""
        assert config["method"] in self.choices("SpeculativeMethod")
        for key, value in config.items():
            self.keys[key].validate_python(value)

    def _field(self, node):
        given = node.value.keywords if isinstance(node.value, ast.Call) else []
        bounds = {each.arg: ast.literal_eval(each.value) for each in given if each.arg in ("ge", "gt", "le", "lt")}
        return pydantic.TypeAdapter(Annotated[self._type(node.annotation), pydantic.Field(**bounds)])

    def _type(self, node):
        with contextlib.suppress(AttributeError):
            return eval(ast.unparse(node), {"__builtins__": {}}, self._names)
        return Any
