"""What the example scripts' command lines share."""

import argparse
from collections.abc import Callable, Sequence


def parser_for(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def run_script(
    run: Callable[[argparse.Namespace], None],
    parser: argparse.ArgumentParser,
    argv: Sequence[str] | None,
) -> None:
    """A bad file or value ends it with one line, and no traceback."""
    try:
        run(parser.parse_args(argv))
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
