"""The entry point. Each command is a module with a `main(arguments)`, imported only when run."""

import atexit
import gc
import importlib
import logging
import os
import sys
from collections.abc import Sequence

from splatkit import __version__
from splatkit.core.errors import InputError, log
from splatkit.kernels.failures import is_out_of_memory, plain_failure

COMMANDS = {
    "demo": "generate a scene, train it, and say how to look at it",
    "train": "turn photos, a video or a posed capture into a scene",
    "view": "look around in a model, in a browser",
    "eval": "score a model on a scene's held-out photos",
    "benchmark": "train and score several scenes, and print a table of them",
    "render": "draw a model to a video or to pictures",
    "mesh": "turn a model into a textured triangle mesh",
    "export": "write a model in another format, as small as you like",
    "info": "describe and check a scene or a model",
    "synth": "generate a scene with known ground truth",
    "fit": "fit a neural field to an image, a mesh or a volume",
    "fetch": "download the runtime that the viewer needs for ONNX models",
    "doctor": "run every kernel here against its reference",
}
_LESS_MEMORY = {
    "train": "Pass a larger --downscale, or a smaller --max-gaussians or --photo-cache",
    "fit": "Pass a smaller --batch or --grid.log2-rows",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit status: 0 when done, 2 for bad input or usage, 1 for anything else."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if name in ("-h", "--help", "help", "--version"):
        print(f"splatkit {__version__}" if name == "--version" else _usage())
        return 0
    if name not in COMMANDS:
        print(f"error: {name!r} is not a command.\n\n" * bool(name) + _usage(), file=sys.stderr)
        return 2
    _set_up_output()
    if arguments is None:
        _set_up_process()
    try:
        return importlib.import_module(f"splatkit.cli.{name}").main(rest) or 0
    except InputError as error:
        log.error("%s", error)
        return 2
    except KeyboardInterrupt as interruption:
        log.info("%s", str(interruption) or "Interrupted.")
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if (message := plain_failure(error)) is None:
            raise
        remedy = _LESS_MEMORY.get(name, "Close other programs, or use a smaller input")
        log.error("%s", f"{message} {remedy}." if is_out_of_memory(error) else message)
        return 1


def _usage() -> str:
    lines = [f"  {name:11}{summary}" for name, summary in COMMANDS.items()]
    closing = "splatkit COMMAND --help lists a command's flags."
    return "\n".join(["usage: splatkit COMMAND ...", "", *lines, "", closing])


class _StderrHandler(logging.Handler):
    """Writes to whatever standard error is now, since the progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        from splatkit.core.terminal import printable

        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        try:
            print(label + printable(record.getMessage()), file=sys.stderr, flush=True)
        except OSError:
            return  # A closed terminal must not keep a run from saving.


def _set_up_process() -> None:
    """Searching torch's objects for garbage, as it loads and at exit, is a third of its cost."""
    gc.set_threshold(10_000, 10, 100)
    atexit.register(gc.freeze)


def _set_up_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    if not any(isinstance(handler, _StderrHandler) for handler in log.handlers):
        log.addHandler(_StderrHandler())
    log.setLevel(logging.INFO)
