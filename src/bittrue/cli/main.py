"""The `bittrue` command."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from bittrue.cli.commands import COMMANDS
from bittrue.cli.handlers import HANDLERS
from bittrue.cli.memory import reuse_freed_memory
from bittrue.cli.parser import parse
from bittrue.errors import InputError, RunError
from bittrue.training.display import printable

GOOD, FAILED, BAD_INPUT = 0, 1, 2


def main(words: Sequence[str] | None = None) -> int:
    try:
        name, given = parse(COMMANDS, sys.argv[1:] if words is None else words)
        as_json = given.pop("json")
        reuse_freed_memory()
        # Standard output carries the result alone, whatever a model's code prints.
        with redirect_stdout(sys.stderr):
            answer = HANDLERS[name](given)
        if answer is None:  # Another process of the job reports.
            return GOOD
        print(json.dumps(answer.data, indent=2) if as_json else printable(answer.text), flush=True)
    except InputError as error:
        return _complain(str(error), BAD_INPUT)
    except (RunError, OSError) as error:
        return _complain(str(error), FAILED)
    except KeyboardInterrupt:
        return _complain("Interrupted.", FAILED)
    return GOOD if answer.ok else FAILED


def _complain(message: str, code: int) -> int:
    print(printable(f"bittrue: {message}"), file=sys.stderr)
    return code
