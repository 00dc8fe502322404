"""The `ragbag` command. This module imports little, so that `main` starts within milliseconds."""

import io
import os
import signal
import sys
import warnings

from ragbag.core.errors import RagbagError


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        # Until the first load begins, there is nothing to reload.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may not fit the terminal's encoding
    try:
        from ragbag.cli.app import run

        with warnings.catch_warnings():
            # Python's own form shows a line of our source, which tells a command's user nothing.
            warnings.showwarning = lambda message, *_: print(f"Warning: {message}", file=sys.stderr)
            run()
    except KeyboardInterrupt:
        sys.exit(130)
    except (RagbagError, OSError) as error:
        if isinstance(error, OSError):
            # Python would try again at exit to write what is left.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
