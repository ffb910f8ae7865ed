"""Runs a program as `python` would, with gradwire in place of `torch.distributed.rpc`."""

import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

USAGE = """usage: python -m gradwire SCRIPT [ARGUMENT ...]
       python -m gradwire -m MODULE [ARGUMENT ...]"""


def _run_script(path: str, main: ModuleType) -> None:
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        sys.exit(f"gradwire: cannot open {path!r}: {error.strerror}")
    main.__file__ = os.path.abspath(path)
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    exec(compile(source, main.__file__, "exec", dont_inherit=True), vars(main))


def _main(arguments: list[str]) -> None:
    import gradwire.drop_in  # noqa: F401

    # Calls name functions by their module, so it must outlast its last line. `runpy`'s would not.
    main = sys.modules["__main__"] = ModuleType("__main__")
    match arguments:
        case ["-h" | "--help"]:
            print(f"{USAGE}\n\n{__doc__}")
        case ["-m", module, *rest]:
            sys.argv[:] = ["-m", *rest]
            runpy._run_module_as_main(module)  # type: ignore[attr-defined]
        case [script, *_] if not script.startswith("-"):
            sys.argv[:] = arguments
            _run_script(script, main)
        case _:
            print(USAGE, file=sys.stderr)
            sys.exit(2)


if __name__ == "__main__":
    _main(sys.argv[1:])
