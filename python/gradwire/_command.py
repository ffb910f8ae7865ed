"""The `gradwire` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's handler would only note the signal, and the command never returns to look.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command([sys.executable, "-m", "gradwire._command"], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
