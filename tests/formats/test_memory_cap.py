"""Damaged files through the command line, in a process that cannot take much more memory."""

import gzip
import json
import re
import struct
import subprocess
import sys

import pytest

from splatkit.formats import SUFFIXES, write_model
from splatkit.formats.skz import container
from tests.formats.models import random_model
from tests.formats.skz.test_skz import records

CAPPED = """
import contextlib, io, json, resource, sys
import psutil, splatkit.api.exports, splatkit.cli.export
from splatkit.cli.main import main

cap = psutil.Process().memory_info().vms + 200 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as said:
        status = main(["export", path, path + ".ply", "--device", "cpu"])
    print(json.dumps([status, said.getvalue()]))
"""


def damaged_files(folder):
    for suffix in SUFFIXES:
        write_model(random_model(40, 1), whole := folder / f"whole{suffix}")
        yield f"cut{suffix}", whole.read_bytes()[: whole.stat().st_size // 2 + 1]
    for suffix in (".skz", ".sog", ".spz", ".safetensors"):
        content = bytearray((folder / f"whole{suffix}").read_bytes())
        content[len(content) // 2 : len(content) // 2 + 80] = bytes(range(80))
        yield f"changed{suffix}", content
    for suffix in (".ply", ".compressed.ply"):
        content = (folder / f"whole{suffix}").read_bytes()
        yield f"billions{suffix}", content.replace(b"vertex 40", b"vertex 4000000000")
    content = (folder / "whole.gltf").read_bytes()
    yield "billions.gltf", re.sub(rb'("count": ?)40', rb"\g<1>4000000000", content)
    content = gzip.decompress((folder / "whole.spz").read_bytes())
    yield "billions.spz", gzip.compress(content[:8] + struct.pack("<I", 4 * 10**9) + content[12:])
    header, chunk = records(folder / "whole.skz")
    header = json.dumps(json.loads(header) | {"chunks": [65536] * 60_000}).encode()
    yield (
        "billions.skz",
        container.start(1) + container.record([header]) + container.record([chunk]),
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_each_gets_one_error_that_is_not_about_memory(tmp_path):
    files = {tmp_path / name: content for name, content in damaged_files(tmp_path)}
    for path, content in files.items():
        path.write_bytes(content)
    done = subprocess.run([sys.executable, "-c", CAPPED, *files], capture_output=True, check=True)
    for path, line in zip(files, done.stdout.splitlines(), strict=True):
        status, said = json.loads(line)
        assert status == 2 and said.count("\n") == 1, said
        assert said.startswith(f"error: {path}: is damaged"), said
