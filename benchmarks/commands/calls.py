"""Times Python statements, in the version of splatkit that this interpreter has.

Reads the inputs and the statements as JSON, and prints the seconds and the bytes written by each.
Both are null for one that needs a name which this version lacks.
"""

import json
import shutil
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

_QUICK = 0.2  # What takes less is run again, now that its modules are imported.
_SETUP = """
import json, pathlib, torch, splatkit, splatkit.tcnn as tcnn
model, learning = splatkit.load(ply), splatkit.load(ply).requires_grad_()
camera = splatkit.Camera(*camera)
pairs = [(camera, torch.zeros(camera.height, camera.width, 3))] * views
config = json.loads(pathlib.Path(tcnn_config).read_text())
places = torch.rand(samples, 3, generator=torch.Generator().manual_seed(0)).requires_grad_()
"""


def size_of(folder: str) -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def timed(statement: str, names: dict) -> tuple[float, int]:
    out, began = tempfile.mkdtemp(), time.process_time()
    try:
        exec(statement, names | {"out": out})
        return time.process_time() - began, size_of(out)
    finally:
        shutil.rmtree(out)


def time_all(names: dict, statements: list[str]) -> list[tuple[float, int] | None]:
    exec(_SETUP, names)
    results = []
    for statement in statements:
        try:
            first = timed(statement, names)
            results.append(min(first, timed(statement, names)) if first[0] < _QUICK else first)
        except AttributeError:
            results.append(None)
    return results


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        found = time_all(*json.load(sys.stdin))
    print(json.dumps(found))
