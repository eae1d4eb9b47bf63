"""Reading a target's declaration, ours or a user's, with every key and value checked."""

from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import yaml

from bittrue.errors import InputError, unknown
from bittrue.targets.target import Target

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def load_target(name: str | Path) -> Target:
    path = BUILT_IN.get(str(name).lower(), Path(name))
    if not path.is_file():
        if path.suffix.lower() in (".yaml", ".yml"):
            raise InputError(f"The target file {path} does not exist.")
        raise unknown("target", str(name), BUILT_IN)
    try:
        declared = yaml.safe_load(path.read_bytes())
        if not isinstance(declared, dict):
            raise InputError("It must hold keys and values.")
        return target_from({"name": path.stem, **declared})
    except (yaml.YAMLError, InputError) as error:
        raise InputError(f"The target {path} is not valid. {error}") from None


def target_from(declared: dict[str, Any]) -> Target:
    return _checked(declared, Target, "target")


def _checked(value: Any, kind: Any, key: str) -> Any:
    if is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        fields = get_type_hints(kind)
        named = {str(name).replace("-", "_"): each for name, each in value.items()}
        for name in named.keys() - fields.keys():
            raise unknown(f"{key} key", name, fields)
        return kind(**{name: _checked(each, fields[name], name) for name, each in named.items()})
    if get_origin(kind) is tuple:
        items = value if isinstance(value, list) else [value]
        return tuple(_checked(each, get_args(kind)[0], key) for each in items)
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise unknown(key, str(value), get_args(kind))
        return value
    if type(value) is not kind:
        wanted = {bool: "true or false", int: "a whole number", str: "text"}
        raise InputError(f"{key} must be {wanted.get(kind, 'keys and values')}, not {value!r}.")
    return value
