"""Reading a YAML file of settings, as people write it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from bittrue.errors import InputError
from bittrue.options import field_name


def read_settings(path: Path, name_of: Callable[[str], str] = field_name) -> dict[str, Any]:
    """The file's values, under the names that `name_of` gives its keys."""
    try:
        content = yaml.safe_load(path.read_bytes())
        tree = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not plain text in UTF-8. Save it as that.") from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if content is None:
        return {}
    if not (isinstance(content, dict) and isinstance(tree, yaml.MappingNode)):
        raise InputError(f"{path} must hold lines of the form `key: value`.")
    _refuse_repeats(path, tree, name_of)
    for _, value in tree.value:
        if isinstance(value, yaml.MappingNode):
            _refuse_repeats(path, value, str)
    return {name_of(str(key)): value for key, value in content.items()}


def _refuse_repeats(path: Path, mapping: yaml.MappingNode, name_of: Callable[[str], str]) -> None:
    """YAML readers silently keep the last of two values."""
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        name, line = name_of(key.value), key.start_mark.line + 1
        if name in lines:
            raise InputError(f"{path} sets {name} twice, on lines {lines[name]} and {line}.")
        lines[name] = line
