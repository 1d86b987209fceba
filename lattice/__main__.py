"""Transcribe and align speech, score transcripts, estimate language models, and check lattice."""

import argparse
import importlib
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence

from lattice import commands
from lattice.errors import InputError


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lattice", description=__doc__)
    choices = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name in [each.name for each in pkgutil.iter_modules(commands.__path__) if not each.ispkg]:
        module = importlib.import_module(f"{commands.__name__}.{name}")
        text = module.__doc__ or ""
        own = choices.add_parser(name, help=text.partition("\n")[0], description=text)
        module.add_arguments(own)
        own.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: commands.note(message)
            status: int = options.run(options)
            return status
    except BrokenPipeError:  # The reader has left, as `head` does. Python would flush once more.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (InputError, OSError) as error:
        commands.report(error)
    except ModuleNotFoundError as error:
        if options.command not in ("align", "transcribe"):
            raise
        advice = f"pip install 'lattice-fb[{options.command}]'"
        commands.report(InputError(f"{error}. `lattice {options.command}` needs `{advice}`"))
    except KeyboardInterrupt:
        return 130
    return 1


if __name__ == "__main__":
    sys.exit(main())
