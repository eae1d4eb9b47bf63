"""Reading a target's declaration, ours or a user's, with every key and value checked."""

from pathlib import Path

from bittrue.errors import InputError, unknown
from bittrue.options import from_keywords
from bittrue.targets.target import Target
from bittrue.yaml_files import read_settings

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def load_target(name: str | Path) -> Target:
    path = BUILT_IN.get(str(name).lower(), Path(name).expanduser())
    if not path.is_file():
        if path.suffix.lower() in (".yaml", ".yml"):
            raise InputError(f"The target file {path} does not exist.")
        raise unknown("target", str(name), BUILT_IN)
    declared = read_settings(path)
    if not declared:
        raise InputError(f"The target {path} is empty: it must hold keys and values.")
    try:
        return from_keywords(Target, {"name": path.stem, **declared})
    except InputError as error:
        raise InputError(f"The target {path} is not valid. {error}") from None
