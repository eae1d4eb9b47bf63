"""Flags and help, derived from the settings dataclasses."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from bittrue import __version__
from bittrue.errors import InputError, unknown
from bittrue.options import Option, explanations, options, split_list
from bittrue.pipeline.config import SYNONYMS

LETTERS = {"arch": "-a", "batch_size": "-b", "workers": "-j", "print_freq": "-p", "out": "-o"}
NUMBER = re.compile(r"-?[\d.]+(e-?\d+)?,?")


@dataclass(frozen=True, kw_only=True)
class Group:
    """The flags that a command takes from one dataclass."""

    title: str
    settings: type
    only: tuple[str, ...] = ()

    def options(self) -> list[Option]:
        return [each for each in options(self.settings) if not self.only or each.name in self.only]


@dataclass(frozen=True, kw_only=True)
class Command:
    summary: str
    example: str
    arguments: dict[str, str] = field(default_factory=dict)
    """Positional ones with their help. A name that ends in ? is optional, and in + repeats."""
    groups: Sequence[Group] = ()


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(commands: dict[str, Command], words: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command's name and what was typed for it, still as text. Defaults are left out."""
    if not words or words[0].startswith("-"):
        _overview(commands).parse_args(words or ["--help"])
    name = words[0]
    if name not in commands:
        raise unknown("command", name, commands)
    command = commands[name]
    parser = _parser(name, command)
    given, rest = parser.parse_known_intermixed_args(_normalised(words[1:], command))
    for word in rest:
        if word.startswith("-"):
            raise unknown("option", word.partition("=")[0], _spelled(command))
        parser.error(f"unexpected argument {word!r}")
    return name, {key: value for key, value in vars(given).items() if value is not None}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _spelled(command: Command) -> list[str]:
    return ["--json", *(_flag(each.name) for group in command.groups for each in group.options())]


def _normalised(words: Sequence[str], command: Command) -> list[str]:
    """Reads underscores in flags as hyphens, and joins `--mean 0.5 0.5 0.5` into one value."""
    every = (each for group in command.groups for each in group.options())
    lists = {_flag(each.name) for each in every if each.takes(tuple, list)}
    result: list[str] = []
    for word in words:
        flag, equals, value = word.partition("=")
        last_flag, has_value, _ = (result or [""])[-1].partition("=")
        if last_flag in lists and NUMBER.fullmatch(word):
            result[-1] += ("," if has_value else "=") + word.rstrip(",")
        else:
            result.append(flag.replace("_", "-") + equals + value if word[:2] == "--" else word)
    return result


def _overview(commands: dict[str, Command]) -> Parser:
    lines = [f"  {name:<10} {command.summary}" for name, command in commands.items()]
    parser = Parser(
        prog="bittrue",
        usage="bittrue COMMAND [options]",
        description="From a float image classifier to a low-bit one, verified on its runtime."
        + "\n\ncommands:\n"
        + "\n".join(lines),
        epilog="Start with `bittrue demo`. `bittrue COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"bittrue {__version__}")
    return parser


def _parser(name: str, command: Command) -> Parser:
    shown = [key.rstrip("?").replace("+", "...").upper() for key in command.arguments]
    parser = Parser(
        prog=f"bittrue {name}",
        usage=" ".join(["bittrue", name, *shown, "[options]"]),
        description=f"{command.summary}.\n\nexample:\n  {command.example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for key, text in command.arguments.items():
        bare = key.rstrip("?+")
        count: dict[str, Any] = {"nargs": key[-1]} if bare != key else {}
        parser.add_argument(bare, metavar=bare.upper(), help=text, **count)
    parser.add_argument("--json", action="store_true", help="Print the result alone, as JSON.")
    positional = {key.rstrip("?+") for key in command.arguments}
    for group in command.groups:
        section, texts = parser.add_argument_group(group.title), explanations(group.settings)
        for option in group.options():
            if option.name not in positional:
                _add_flag(section, option, texts.get(option.field, "").replace("%", "%%"))
    return parser


def _add_flag(section: Any, option: Option, text: str) -> None:
    name = option.name
    if option.takes(bool):
        on, off = _flag(name), _flag(name[3:] if name.startswith("no_") else f"no_{name}")
        # Both exist, to override a recipe file; help shows the one that changes the default.
        for flag, value in ((on, True), (off, False)):
            shown = argparse.SUPPRESS if value == option.default else text
            section.add_argument(flag, dest=name, action="store_const", const=value, help=shown)
        return
    flags = [LETTERS[name]] if name in LETTERS else []
    flags += [_flag(each) for each in (name, *(k for k, v in SYNONYMS.items() if v == name))]
    if option.default:
        text += f" Default: {option.default}."
    is_set = option.takes(tuple) and bool(option.choices)
    section.add_argument(
        *flags,
        dest=name,
        action="extend" if is_set else "append" if option.takes(dict) else "store",
        type=split_list if is_set else str,
        metavar="KEY=VALUE" if option.takes(dict) else "|".join(option.choices) or _kind(option),
        help=text,
    )


def _kind(option: Option) -> str:
    if option.takes(tuple, list):
        return "X,Y,Z"
    return "N" if option.takes(int) else "X" if option.takes(float) else option.name.upper()
