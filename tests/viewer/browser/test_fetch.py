"""`splatkit fetch onnx`, from a stand-in for the package."""

import base64
import hashlib
import io
import json
import tarfile

import pytest

from splatkit.cli.main import main
from splatkit.core.resources import resource_folder
from splatkit.viewer import onnx_runtime
from splatkit.viewer.site import viewer_files


@pytest.fixture
def archive(tmp_path, monkeypatch):
    path = tmp_path / "package.tgz"
    with tarfile.open(path, "w:gz") as package:
        for name in [*onnx_runtime.FILES, "unwanted.js"]:
            member = tarfile.TarInfo(f"package/dist/{name}")
            member.size = len(name)
            package.addfile(member, io.BytesIO(name.encode()))
    digest = base64.b64encode(hashlib.sha512(path.read_bytes()).digest()).decode()
    monkeypatch.setattr(onnx_runtime, "INTEGRITY", f"sha512-{digest}")
    monkeypatch.setenv("SPLATKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("no_proxy", "*")
    return path


def served():
    return {url: file.read_text() for url, file in viewer_files().items() if url[:6] == "/onnx/"}


def test_without_npm_it_downloads_once(archive, site, monkeypatch):
    monkeypatch.setattr(onnx_runtime, "URL", site.url + site.add(archive))
    assert not served()
    assert main(["fetch", "onnx"]) == 0
    assert served() == {f"/onnx/{name}": name for name in onnx_runtime.FILES}
    archive.unlink()
    assert main(["fetch", "onnx"]) == 0


def test_a_failed_download_says_how_to_do_without(archive, site, monkeypatch, capsys):
    monkeypatch.setattr(onnx_runtime, "URL", site.url + "absent.tgz")
    assert main(["fetch", "onnx"]) == 2
    assert "--archive" in capsys.readouterr().err
    assert main(["fetch", "onnx", "--archive", str(archive)]) == 0 and served()


def test_another_archive_is_refused(archive, capsys):
    archive.write_bytes(archive.read_bytes() + b"\0")
    assert main(["fetch", "onnx", "--archive", str(archive)]) == 2
    assert "checksum" in capsys.readouterr().err and not served()


def test_the_tested_runtime_is_the_fetched_one():
    lock = json.loads((resource_folder("viewer") / "package-lock.json").read_text())
    entry = lock["packages"]["node_modules/onnxruntime-web"]
    assert (entry["version"], entry["integrity"]) == (onnx_runtime.VERSION, onnx_runtime.INTEGRITY)
