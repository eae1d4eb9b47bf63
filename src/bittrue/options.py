"""Settings dataclasses seen as flat options, from which flags, help and YAML keys come."""

import ast
import inspect
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from bittrue.errors import InputError, unknown

T = TypeVar("T")
KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number"}


@dataclass(frozen=True)
class Option:
    field: str
    kinds: tuple[Any, ...]
    """The types that its annotation allows."""
    default: Any

    @property
    def name(self) -> str:
        """The field's name, less the underscore that keeps `from_` apart from the keyword."""
        return self.field.rstrip("_")

    def takes(self, *kinds: Any) -> bool:
        return any((get_origin(kind) or kind) in kinds for kind in self.kinds)

    @property
    def choices(self) -> list[str]:
        return [choice for kind in self.kinds for choice in _choices(kind)]

    def parse(self, value: Any) -> Any:
        """Gives a flag's text or a YAML value the field's type."""
        for kind in self.kinds:
            if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
                return from_keywords(kind, {field_name(key): each for key, each in value.items()})
            with suppress(ValueError, TypeError):
                return _convert(value, kind)
        if self.choices:
            items = value if isinstance(value, list | tuple) else split_list(str(value))
            wrong = next((each for each in items if each not in self.choices), value)
            raise unknown(self.name, str(wrong), self.choices)
        kinds = [kind for kind in self.kinds if kind is not NoneType]
        raise InputError(f"{self.name} must be {' or '.join(map(_wording, kinds))}, not {value!r}.")


def field_name(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


@cache
def options(settings: type) -> list[Option]:
    hints = get_type_hints(settings)
    found = []
    for field in fields(settings):
        hint = hints[field.name]
        kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        default = field.default if field.default is not MISSING else None
        found.append(Option(field.name, kinds, default))
    return found


def explanations(settings: type) -> dict[str, str]:
    """The docstring under each field. Python drops these, so they are read from the source."""
    definition: Any = ast.parse(inspect.getsource(settings)).body[0]
    return {
        ast.unparse(field.target): " ".join(str(below.value.value).split())
        for field, below in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign)
        and isinstance(below, ast.Expr)
        and isinstance(below.value, ast.Constant)
    }


def build(settings: type[T], values: Mapping[str, Any]) -> T:
    """Makes `settings` from those of the flat `values` that are its own."""
    given = [option for option in options(settings) if option.name in values]  # type: ignore[arg-type]
    return settings(**{option.field: option.parse(values[option.name]) for option in given})


def names(*groups: type) -> set[str]:
    return {option.name for settings in groups for option in options(settings)}


def refuse_unknown(given: Iterable[str], *groups: type) -> None:
    for name in sorted(set(given) - names(*groups)):
        raise unknown("setting", name, names(*groups))


def from_keywords(settings: type[T], values: Mapping[str, Any]) -> T:
    """Makes `settings` from a function's keywords, which must all be its own."""
    refuse_unknown(values, settings)
    return build(settings, values)


def flatten(settings: Any) -> dict[str, Any]:
    """The values of `settings`, in the plain types that YAML and JSON have."""
    kind: type = type(settings)
    return {option.name: _plain(getattr(settings, option.field)) for option in options(kind)}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _convert(value: Any, kind: Any) -> Any:
    origin, arguments, text = get_origin(kind), get_args(kind), str(value).strip()
    if kind is NoneType and text.lower() in ("none", "null"):
        return None
    if kind is NoneType or value is None:
        raise ValueError
    if origin is Literal:
        return arguments[[str(choice).lower() for choice in arguments].index(text.lower())]
    if origin is dict:
        pairs = value.items() if isinstance(value, dict) else (x.rsplit("=", 1) for x in value)
        return {str(key): _convert(item, arguments[1]) for key, item in pairs}
    if origin in (tuple, list):
        items = value if isinstance(value, list | tuple) else split_list(text, arguments[0])
        if origin is tuple and ... not in arguments and len(items) != len(arguments):
            raise ValueError
        return origin(_convert(item, arguments[0]) for item in items)
    if kind is bool:
        return bool(["false", "true"].index(text.lower()))
    return kind(text if kind in (int, float) else str(value))


def split_list(text: str, kind: Any = str) -> list[str]:
    return re.split(r"[,x\s]+" if kind in (int, float) else r"\s*,\s*", text.strip("[]() "))


def _choices(kind: Any) -> list[str]:
    if get_origin(kind) in (tuple, list):
        return _choices(get_args(kind)[0])
    return [str(choice) for choice in get_args(kind)] if get_origin(kind) is Literal else []


def _wording(kind: Any) -> str:
    if is_dataclass(kind):
        return "keys and values"
    if get_origin(kind) is dict:
        return "pairs written KEY=VALUE"
    if get_origin(kind) in (tuple, list):
        return f"a list, each {_wording(get_args(kind)[0])}"
    return KIND_NAMES.get(kind, "text")
