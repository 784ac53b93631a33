"""`splatkit benchmark`. A real process for each scene is slow, so most tests train in this one."""

import csv
import io
import json
import signal
import subprocess
import sys
from contextlib import redirect_stdout

import numpy as np
import pytest
import torch

import splatkit
from splatkit.api import benchmark as module
from splatkit.api.results import Results, Row
from splatkit.cli.main import main
from splatkit.core.errors import RunFailed
from splatkit.core.memory import peak_bytes
from splatkit.training.lpips import Lpips
from tests.scene_fixtures import metrics_of, start_splatkit

QUICK = {"steps": 20, "device": "cpu", "splats": {"stereo_seeds": 0, "clear_floaters": False}}


@pytest.fixture
def commands(monkeypatch):
    """Those that a benchmark has run, here instead of in other processes."""
    ran = []

    def run_here(words, should_stop):
        ran.append(words[0])
        with redirect_stdout(io.StringIO()) as output:
            if main(words):
                raise RunFailed("It went wrong")
        return output.getvalue()

    monkeypatch.setattr(module, "_splatkit", run_here)
    return ran


def test_namesakes_are_kept_apart_and_nothing_is_trained_twice(
    commands, tiny_scene, make_scene, tmp_path, monkeypatch
):
    scenes, out = [tiny_scene, make_scene(seed=1)], tmp_path / "table"
    first = splatkit.benchmark(scenes[:1], out, lpips=False, **QUICK).rows[0]
    results = splatkit.benchmark(scenes[::-1], out, lpips=False, **QUICK)
    other, same = results.rows
    assert commands == ["train"] * 2 and (same.psnr, same.run) == (first.psnr, first.run)
    assert first.scene == "still life" and same.scene == f"{tiny_scene.parent.name}/still life"
    assert other.psnr != same.psnr == pytest.approx(splatkit.evaluate(same.run).psnr, abs=0.01)
    assert same.file_bytes == (out / same.run / "scene.ply").stat().st_size
    assert same.gaussians == len(splatkit.load(same.run))
    assert results.mean["psnr"] == pytest.approx((other.psnr + same.psnr) / 2)
    *_, mean = csv.DictReader(io.StringIO((out / "results.csv").read_text()))
    assert float(mean["ssim"]) == pytest.approx((other.ssim + same.ssim) / 2)
    assert f"{same.psnr:.2f}" in (out / "results.md").read_text()

    assert splatkit.benchmark(scenes, out, **QUICK).mean["lpips"] is None  # It has no weights.
    monkeypatch.setattr(Lpips, "__init__", lambda self, _: setattr(self, "unavailable", None))
    monkeypatch.setattr(Lpips, "scores", lambda *_: {"lpips": 0.25, "lpips_normalized": 0.5})
    splatkit.train(out=other.run, resume=True, steps=60)  # No longer the table's model.
    rows = splatkit.benchmark(scenes, out, config=out / "settings.toml").rows
    assert [(row.lpips, row.steps) for row in rows] == [(0.25, 20), (None, 20)]
    assert commands.count("train") == 2

    before = (out / "results.md").read_text()
    with pytest.raises(splatkit.InputError, match=r"steps was 20 and is now 30.*sh_degree was 3"):
        splatkit.benchmark(
            scenes, out, config=out / "settings.toml", steps=30, splats={"sh_degree": 1}
        )
    assert (out / "results.md").read_text() == before


def test_a_clip_s_file_size_is_that_of_all_its_instants(commands, tmp_path):
    words = ["synth", "dynamic", str(tmp_path / "toys"), "--views=4", "--frames=3", "--width=32"]
    assert main(words) == 0
    (row,) = splatkit.benchmark([tmp_path / "toys"], tmp_path / "table", lpips=False, **QUICK).rows
    assert row.file_bytes == (tmp_path / row.run / "model.safetensors").stat().st_size


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_it_goes_on_past_a_failure_and_after_an_interruption(tiny_scene, tmp_path, capsys):
    out, missing = tmp_path / "table", tmp_path / "no such é"
    flags = [tiny_scene, missing, "--out", out, "--steps", 400, "--device", "cpu", "--no-lpips"]
    process = start_splatkit("benchmark", *flags)
    next(line for line in process.stderr if " step " in line)
    process.send_signal(signal.SIGTERM)
    said = process.communicate()[1]
    assert process.returncode == 1 and "Stopped and saved" in said and "failed" not in said
    assert "Not finished: still life" in (out / "results.md").read_text()

    assert main(["benchmark", *map(str, flags), "--json"]) == 1
    printed = capsys.readouterr()
    found = json.loads(printed.out)
    done, failed = found["scenes"]
    assert "from the beginning" not in printed.err
    assert printed.err.index(f"{missing} does not exist") < printed.err.index("Scene 1 of 2")
    assert done["steps"] == 400 and done["psnr"] == metrics_of(out / done["run"])["psnr"] > 20
    assert found["mean"]["psnr"] == done["psnr"] and f"{missing}: " in failed["error"]
    assert "Mean of 1 of 2" in (out / "results.md").read_text()


def test_files_in_the_current_folder_are_not_imported(tmp_path, monkeypatch):
    for name in ("splatkit.py", "json.py"):
        (tmp_path / name).write_text("raise SystemExit('The wrong one')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [place for place in sys.path if place])
    assert b"benchmark" in module._splatkit(["--help"], lambda: False)


def test_peak_memory_is_not_inherited():
    ballast = np.ones(600_000_000, np.uint8)
    program = "import torch, splatkit.core.memory as m; print(m.peak_bytes(torch.device('cpu')))"
    own = int(subprocess.check_output([sys.executable, "-c", program]))
    assert 5e7 < own < peak_bytes(torch.device("cpu")) - ballast.nbytes / 2


def test_names_stay_text():
    names = ["=1+1", "a|b*c*", 'x,"y"\n<b>z', "_a_b", "bad\udcff\x1b[2J"]
    results = Results([Row(name, "", "", error=name) for name in names])
    cells = [row[0] for row in csv.reader(io.StringIO(results.csv))][1:-1]
    assert cells == ["./=1+1", "a|b*c*", r'x,"y"\n<b>z', "_a_b", r"bad\udcff\x1b[2J"]
    assert ",=" not in results.csv
    markdown_it = pytest.importorskip("markdown_it")
    tokens = markdown_it.MarkdownIt("js-default").parse(results.markdown)
    texts = [
        t.children
        for t, before in zip(tokens[2:], tokens, strict=False)
        if before.type == "tr_open"
    ]
    assert [[part.content for part in parts] for parts in texts[1:-1]] == [
        [cell.removeprefix("./")] for cell in cells
    ]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["SCENE"], "listed twice"),
        (["--no-eval"], "held out"),
        (["--init", "a.ply"], "anew"),
        ([], "holds files"),
    ],
)
def test_what_would_spoil_a_table_is_refused(tiny_scene, tmp_path, capsys, flags, words):
    (tmp_path / "results.csv").write_text("mine")
    flags = [str(tiny_scene) if flag == "SCENE" else flag for flag in flags]
    assert main(["benchmark", str(tiny_scene), *flags, "--out", str(tmp_path)]) == 2
    assert words in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
