"""Every benchmark, through its command line, at a toy size on generated scenes."""

import inspect
import json
import logging
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import splatkit
from benchmarks.commands.cases import CASES
from benchmarks.recipe.search import Knob, Search
from splatkit import compat, extend, tcnn
from splatkit.cli.main import COMMANDS, main
from splatkit.scenes.synth import generate_scene
from splatkit.scenes.synth.clip import generate_clip
from tests.conftest import CPU, ROOT
from tests.distributed.threads import ranks_as_threads  # noqa: F401
from tests.methods.dynamic import takes
from tests.scene_fixtures import metrics_of

pytestmark = pytest.mark.usefixtures("ranks_as_threads")
HELPERS = {"distributed/subject.py", "offload/town.py"}
COUNTED = "benchmarks/projection"  # In tests/kernels/cuda/test_projection.py.


@pytest.fixture
def benchmark(monkeypatch, capfd):
    """Runs a script or a package in this process, and returns what it printed."""
    start = subprocess.run

    def start_here(words, **options):
        """Some start splatkit anew for its peak memory, which would take most of their time."""
        if words[1:3] != ["-m", "splatkit"]:
            return start(words, **options)
        assert main([*map(str, words[3:])]) == 0

    monkeypatch.setattr(subprocess, "run", start_here)

    def run(name, *words, statuses=(0,)):
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        capfd.readouterr()
        try:
            if name.endswith(".py"):
                monkeypatch.syspath_prepend((ROOT / name).parent)
                runpy.run_path(str(ROOT / name), run_name="__main__")
            else:
                runpy.run_module(name.replace("/", "."), run_name="__main__", alter_sys=True)
        except SystemExit as end:
            assert (end.code or 0) in statuses, capfd.readouterr()
        return capfd.readouterr().out

    yield run
    logging.disable(logging.NOTSET)  # A script may have silenced it, as in a process of its own.


def in_a_process(*words, statuses=(0,)):
    ended = subprocess.run(
        [sys.executable, *map(str, words)], cwd=ROOT, capture_output=True, text=True
    )
    assert ended.returncode in statuses and "Traceback" not in ended.stderr, ended.stderr
    return ended.stdout


def figures(pattern, text):
    """The numbers that stand where `pattern` has a #."""
    found = re.findall(pattern.replace("#", r"(-?\d[\d,]*\.?\d*(?:e[-+]\d+)?)"), text)
    assert found, text
    return [float(number.replace(",", "")) for number in found]


def records(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def table(text):
    header, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in text.splitlines()
        if line.startswith("| ")
    )
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks") / "town"
    generate_scene("city", folder, views=9, width=200, shift=(500_000, 0, 0))
    return folder


def test_every_benchmark_is_run():
    folders = ("benchmarks", "distributed", "offload")
    paths = [path for folder in folders for path in (ROOT / folder).glob("*.py")]
    paths += [path.parent for path in ROOT.glob("benchmarks/*/__main__.py")]
    names = {path.relative_to(ROOT).as_posix() for path in paths} - HELPERS
    source = (ROOT / "tests/test_benchmarks.py").read_text()
    assert len(names) > 20 and not [name for name in names if f'"{name}"' not in source]


def test_commands(benchmark, tmp_path):
    cases = ["--cases", "(info ply|load .spz|export .splat, small, P)", "--against", sys.executable]
    rows = benchmark("benchmarks/commands", tmp_path, *cases).splitlines()[-3:]
    assert len(json.loads((tmp_path / "against.json").read_text())) == 3
    assert all(float(cell) > 0 for row in rows for cell in row.split("|")[2:5])


def test_every_command_and_public_function_is_timed():
    assert {case.command.split()[0] for case in CASES if case.command} == set(COMMANDS)
    called = set(re.findall(r"(\w+)\(", " ".join(case.call for case in CASES)))
    for module in (splatkit, compat, extend, tcnn):
        functions = {name for name in module.__all__ if inspect.isfunction(getattr(module, name))}
        assert functions <= called
    assert {"Camera", "Player", "Encoding", "Network", "NetworkWithInputEncoding"} <= called


def test_tiles(benchmark, tmp_path):
    flags = [
        "--ranks",
        "1",
        "2",
        "--steps",
        "20",
        "--batch",
        "1024",
        "--width",
        "24",
        "--views",
        "9",
    ]
    one, two = table(benchmark("benchmarks/city_scale.py", "tiles", tmp_path, *flags))
    assert float(one["Bytes a ray"]) == 0 < float(two["Bytes a ray"])
    assert float(two["PSNR"]) == pytest.approx(float(one["PSNR"]), abs=2)


def test_blocks(benchmark, tmp_path):
    generate_scene("city", scene := tmp_path / "city", views=16, width=128)
    flags = ["--steps", "40", "--longer", "1", "--downscale", "2", "--capacity", "2000"]
    text = benchmark("benchmarks/city_scale.py", "blocks", tmp_path, scene, *flags)
    blocks, one = (float(row["PSNR"]) for row in table(text))
    assert [one, *figures("one model: # dB", text)] == pytest.approx([blocks] * 2, abs=1)
    text = benchmark(
        "benchmarks/city_scale.py", "larger", tmp_path, run := tmp_path / "city-splats-blocks"
    )
    assert figures("'blocks': #,", text) == [4, 40] and max(figures("'loads': #,", text)) < 12
    text = benchmark("benchmarks/city_scale.py", "update", tmp_path, run)
    (red, less), (blue, more) = figures(r"\[#", text), figures(r"#\]", text)
    assert more - less > blue - red + 10 and "-update-1" in text


def test_blocks_on_disk(benchmark, tmp_path):
    text = benchmark("benchmarks/city_scale.py", "disk", tmp_path, "--views=24", "--blocks=6")
    assert 1 < figures("# times", text)[0] < 15


def test_compression(benchmark, tiny_run, tiny_scene, tmp_path):
    name = "benchmarks/compression.py"
    flags = ["--photos", "30kB", "--no-photos", "30kB", "--formats", "spz", "--steps", "2"]
    text = benchmark(name, "sizes", tiny_run, tiny_scene, "--out", tmp_path, *flags)
    *small, spz = records(text)
    assert len(small) == 2 and all(row["bytes"] <= 30_000 < spz["bytes"] for row in small)
    assert spz["psnr"] == pytest.approx(metrics_of(tiny_run)["psnr"], abs=0.5)
    (results := tmp_path / "results.jsonl").write_text(text)
    benchmark(name, "plot", results, tmp_path / "plot.svg")
    assert "no photos" in (tmp_path / "plot.svg").read_text()
    text = benchmark(name, "decode", tmp_path / "photos-30kB.skz")
    assert figures("# Gaussians", text) == [small[0]["gaussians"]]
    given = tiny_run / "scene.ply", tiny_scene, sys.executable, "--with-photos", "--steps", 0
    other, this = records(in_a_process(name, "speed", *given, "--split", 2))
    assert 0.95 * other["bytes"] <= this["bytes"] <= other["bytes"] and this["of_other"] > 0
    assert this["psnr"] == pytest.approx(other["psnr"], abs=0.3)
    (row,) = records(benchmark(name, "smoothness", tiny_scene, "--steps", 40, "--weights", 0.3))
    assert row["psnr"] == pytest.approx(row["psnr_before"], abs=1)


def test_sog(benchmark, tiny_run, tiny_scene):
    name = "benchmarks/sog.py"
    [row] = records(in_a_process(name, "file", tiny_run / "scene.ply", "--scene", tiny_scene))
    assert 0 < row["write_sog_seconds"] < row["command_seconds"] and row["psnr_on_renders"] > 35
    [row] = records(benchmark(name, "chunks", "--rows", 2000, "--sh-degree", 1, "--repeats", 1))
    assert row["rows"] == 2000 and 8 * 2000 < row["bytes"] < 30 * 2000


def test_clips(benchmark, tmp_path):
    generate_clip(scene := tmp_path / "clip", views=6, width=32, frames=3)
    name, flags = "benchmarks/dynamic.py", ["--steps", 80, "--out", tmp_path]
    text = benchmark(name, "ablation", scene, *flags, "--runs", "lite", "unpruned", "static")
    lite, unpruned, _ = (row for row in records(text) if "gaussians" in row)
    assert lite["gaussians"] < unpruned["gaussians"] and '"resumed": true' in text
    assert unpruned["skz"] == pytest.approx(unpruned["test"], abs=1)
    mean = records(benchmark(name, "pruning", scene, *flags, "--seeds", 1))[-1]
    assert mean["gaussians"] < mean["gaussians_before"] and mean["player_speedup"] > 0
    video = takes.film(tmp_path / "a.mkv", walk=0)
    rows = records(benchmark(name, "video", video, *flags, "--downscale", 4, "--steps", 240))
    moving, still = (row for row in rows if "method" in row)
    assert moving["test_images"] == still["test_images"] == 2 and moving["psnr"] > still["psnr"]
    assert records(benchmark(name, "fit", scene, *flags))[-1]["training_psnr"] > lite["test"] - 1
    row = records(
        benchmark(name, "speed", tmp_path / "lite", "--gaussians", 5000, "--size", 32, 24)
    )[0]
    assert row["gaussians"] >= 5000 and row["least_alive"] >= 1250 and row["player_fps"] > 0
    (row,) = records(benchmark(name, "memory", *flags, "--frames", 3, "--width", 32))
    assert row["peak_memory_bytes"] > row["decoded_bytes"] >= 3 * 4 * 32 * 24 * 3


def test_elastic(benchmark, tiny_scene, tmp_path):
    name, flags = (
        "benchmarks/elastic.py",
        ["--steps", "60", "--sweep", "3", "--max-gaussians", "2000"],
    )
    text = benchmark(name, "quality", tiny_scene, "--out", tmp_path, *flags)
    sweep, *rows = records(text)
    assert sweep["least_gain"] > 0 and [rows[0]["gaussians"], rows[-1]["gaussians"]] == [20, 2000]
    assert rows[-1]["elastic"] == rows[-1]["direct"] > rows[0]["direct"]
    (results := tmp_path / "results.jsonl").write_text(text)
    benchmark(name, "plot", tmp_path / "plot.svg", results)
    assert "Pruned" in (tmp_path / "plot.svg").read_text()
    text = benchmark(name, "million", tmp_path / "elastic", "--gaussians", 6000)
    assert figures("# Gaussians", text) == [6000, 2000]


def test_flaws(benchmark, tiny_scene, tmp_path):
    flags = [tiny_scene, "--steps", 80, "--width", 32, "--seeds", 1, "--cache", tmp_path]
    text = benchmark("benchmarks/flaws.py", *flags)
    scores = {record["row"]: record["psnr"] for record in records(text)}
    assert len(set(scores.values())) >= 5 and scores["all"] < scores["clean"]
    assert [row["Held-out PSNR"] for row in table(text)] == list(scores)
    again = benchmark("benchmarks/flaws.py", *flags, "--rows", "poses")
    assert records(again)[0] in records(text)  # Its time too, so it came from the cache.


def test_levenberg_marquardt(benchmark, tiny_scene):
    flags = "--config", "classic", "--steps", 120, "--downscale", 2, "--joint"
    text = benchmark("benchmarks/levenberg_marquardt.py", tiny_scene, *flags)
    adam, lm, shortened, _ = figures("# dB", text)
    assert lm > min(adam, shortened)


def test_many_photos(benchmark, tiny_scene):
    text = benchmark("benchmarks/many_photos.py", tiny_scene, "--photos", 20, "--megapixels", 0.005)
    assert figures("peak # MB", text)[0] > 50
    assert [0 <= share < 100 for share in figures("waiting #%", text)] == [True] * 3


def test_mesh(benchmark, tiny_run, tiny_scene):
    pytest.importorskip("open3d")
    flags = ["--samples", "3000", "--min-fragment", "1"]
    text = benchmark("benchmarks/mesh.py", tiny_run, tiny_scene, *flags, statuses=(0, 1))
    assert 0 < figures("Chamfer distance #%", text)[0] < 5


def test_recipe(benchmark, tiny_scene, tmp_path):
    results, recipes, task = (
        tmp_path / "trials.jsonl",
        tmp_path / "r.json",
        f"{tiny_scene.name}:2:40",
    )
    idle = dict.fromkeys(["rates.sh0", "rates.opacity_logits", "rates.log_scales"], 0)
    recipes.write_text(json.dumps({"default": {}, "idle": idle, "wrong": {"ssim_weight": 2}}))
    flags = tiny_scene.parent, "--results", results, "--device", "cpu"
    compare = *flags, "--recipes", recipes, "--compare", task
    text = benchmark("benchmarks/recipe", *compare)
    default, idle = figures(" psnr #", text)
    assert default > idle + 1 and "failed" in text
    assert figures(" psnr #", benchmark("benchmarks/recipe", *compare)) == [default, idle]
    assert len(results.read_text().splitlines()) == 4, "only the failed trial ran again"
    assert "rates.means" in benchmark("benchmarks/recipe", *flags, "--search", task, "--seconds=1")
    assert json.loads(results.read_text().splitlines()[-1])["psnr"] > idle


def test_beside_release(benchmark, tiny_scene, tmp_path, monkeypatch):
    def in_process(command, run=subprocess.run, **options):
        if "train" not in command:
            return run(command, **options)
        return main(command[3:] + ["--steps", "60"] * ("--steps" not in command))

    monkeypatch.setattr(subprocess, "run", in_process)
    flags = "--beside", "python", "--runs", tmp_path, "--seeds", 1, "--steps", 200
    [row] = table(benchmark("benchmarks/beside_release.py", f"{tiny_scene}:2", *flags))
    assert float(row["Other"]) == pytest.approx(float(row["This"]), abs=0.2)
    assert float(row["Other, long"]) > float(row["This"]) + 0.5
    assert len(list((tmp_path / "this").glob("*steps*"))) > 2, "shorter runs fell short"


def test_the_search_for_a_recipe_climbs_a_noisy_hill():
    knobs = {name: Knob(1.0, 2, 0.01, 100) for name in "abcdef"}
    random, trials, best = np.random.default_rng(0), [], np.array([2, -2, 1, 0, 0, 3])
    for _ in range(10):
        search = Search(knobs, trials)
        for settings in (search.suggest(random) for _ in range(30)):
            off = np.log2(list(settings.values())) - best
            scores = {"psnr": random.normal(-0.06 * off @ off, 0.1), "ssim": 0.9, "work": 1}
            trials.append({"name": "search", "task": "", "code": "", "settings": settings} | scores)
    assert np.abs(search.centre - best).max() < 0.5


def test_reflections_and_their_rays(benchmark, tmp_path):
    generate_scene("mirror", scene := tmp_path / "mirror", views=9, width=32)
    text = benchmark(
        "benchmarks/reflections.py", scene, tmp_path, "--steps=120", "--max-gaussians=1000"
    )
    scores = [metrics_of(tmp_path / name)["psnr"] for name in ("default", "reflective")]
    assert figures("all # dB", text)[:2] == pytest.approx(scores, abs=0.02)
    assert len(figures("reflective # dB", text)) == 3 and (tmp_path / "comparison.png").exists()
    assert figures("its render: # dB", text)[0] > 20
    assert f"psnr {scores[1]:.2f} ({scores[1] - scores[0]:+.2f})" in text
    flags = ["--counts", "500", "--pixels", "768"]
    assert "FPS at 32x24" in benchmark(
        "benchmarks/tracing.py", tmp_path / "reflective", scene, *flags
    )


def test_moving(benchmark, tiny_run, tiny_scene):
    text = benchmark("benchmarks/moving.py", tiny_run, tiny_scene, "--rounds", 1)
    assert figures("moved camera: # dB", text)[0] > 50 and len(figures(": # ms", text)) == 5


def test_lenses(benchmark, tiny_run, tiny_scene, tmp_path):
    flags = ["--views", 1, "--rounds", 1, "--batch", 2, "--pictures", tmp_path]
    text = benchmark("benchmarks/lenses.py", tiny_run, tiny_scene, *flags, statuses=(0, 1))
    cameras, batches = map(table, text.split("\n\n"))
    assert len(cameras) == len(list(tmp_path.glob("*.png"))) == 7 and len(batches) == 3
    assert all(float(row["dB"]) > 25 for row in cameras)


def test_tracing(benchmark, tiny_run, tiny_scene):
    flags = ["--counts", "500", "5000", "--pixels", "200"]
    rows = table(benchmark("benchmarks/tracing.py", tiny_run, tiny_scene, *flags))
    assert [row["Gaussians"] for row in rows] == ["500", "5,000"]
    assert all(float(row["Rays that hit"].rstrip("%")) > 90 for row in rows)


def test_reprojection(benchmark, town):
    (row,) = table(benchmark("benchmarks/reprojection.py", town))
    (turned,) = table(benchmark("benchmarks/reprojection.py", town, "--disturb", 2, statuses=(1,)))
    assert float(row["Median px"]) < 0.5 < float(turned["Median px"])


def test_geometry(benchmark, town, tmp_path):
    flags = [town, "--survey", "--steps", 40, "--width", 48, "--pictures", tmp_path]
    text = benchmark("benchmarks/geometry.py", *flags)
    heights = [float(share) for share in re.findall(r"height ([\d.]+)% in the median", text)]
    assert len(heights) == len(list(tmp_path.glob("*.png"))) == 2 and 0 < max(heights) < 20


def test_survey(benchmark, town, tmp_path):
    pytest.importorskip("rasterio")
    splatkit.train(town, out=tmp_path, steps=60, max_gaussians=5000)
    text = benchmark("benchmarks/survey.py", tmp_path, town, statuses=(0, 1))
    assert figures("the whole map by # px", text)[0] < 1


@pytest.fixture(scope="module")
def data(make_scene, tiny_run, tmp_path_factory):
    """Generated scenes under the names of the real ones."""
    folder = tmp_path_factory.mktemp("data")
    for name in ("bonsai", "caliterra"):
        shutil.copytree(make_scene(), folder / "data" / name)
    shutil.copytree(make_scene(cut_out="alpha", views=9, width=32), folder / "data/lego")
    (folder / "models").mkdir()
    shutil.copy(tiny_run / "scene.ply", folder / "models/bonsai-120k.ply")
    return folder


def test_speed(benchmark, data, tiny_run, tmp_path):
    benchmark(
        "benchmarks/speed",
        "--data",
        data,
        "--out",
        out := tmp_path / "speed.json",
        "--toy",
        "--device=cpu",
    )
    found = json.loads(out.read_text())
    assert found["render"]["psnr"] == pytest.approx(metrics_of(tiny_run)["psnr"], abs=0.01)
    assert found["player"]["least_db"] > 45 and found["step"]["ms"] > 0
    assert found["profile"]["ms_per_call"].keys() >= {
        "project",
        "blend",
        "blend_backward",
        "update",
    }


def test_the_figures_of_a_gpu_and_of_gsplat(data, tmp_path, monkeypatch):
    """Without a GPU, those that need none, with our rasterizer in the place of gsplat's."""
    gsplat = pytest.importorskip("gsplat")
    from benchmarks.speed.bench import Bench
    from benchmarks.speed.gpu_figures import FIGURES
    from splatkit.compat import rasterization

    on_gpu = torch.cuda.is_available()
    monkeypatch.setattr(gsplat, "rasterization", rasterization)
    bench = Bench(data, torch.device("cuda", 0) if on_gpu else CPU, tmp_path, is_toy=True)
    names = FIGURES.keys() - (set() if on_gpu else {"launch", "step"})
    found = {name: FIGURES[name](bench) for name in sorted(names)}
    assert found["gsplat_bonsai"]["psnr"] == pytest.approx(found["bonsai_classic"]["psnr"], abs=1.5)


def test_fields(benchmark, data, tmp_path):
    benchmark("benchmarks/fields", "--data", data / "data", "--work", tmp_path, "--toy")
    found = json.loads((tmp_path / "fields.json").read_text())
    assert found["lego"]["psnr"] > max(run["psnr"] for run in found["probes_lego"]) + 1
    assert found["fusion"].keys() == {"nerf", "image", "sdf", "volume"}
    assert "learned probes" in (tmp_path / "probes.svg").read_text()
    assert all(run["first_scattered_seconds"] > 0 for run in found["probes_mosaic"])


def test_eikonal():
    sizes = "--points", 64, "--rounds", 2, "--only", "small table, smooth"
    printed = in_a_process("benchmarks/fields/eikonal.py", "--beside", sys.executable, *sizes)
    (found,) = json.loads(printed).values()
    assert found["last_loss"] == pytest.approx(found["beside"]["last_loss"]) and found["ratio"] > 0


@pytest.fixture
def _with_chromium():
    """Playwright runs once in a process, and the viewer's tests may have it in this one."""
    pytest.importorskip("playwright")
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")


@pytest.mark.usefixtures("_with_chromium")
def test_browser(tiny_run):
    flags = ["--only", "splatkit", "--frames", "1", "--size", "64", "48"]
    assert (
        figures("# dB", in_a_process("benchmarks/browser", tiny_run / "scene.ply", *flags))[0] > 35
    )


@pytest.mark.usefixtures("_with_chromium")
def test_textured_meshes(tiny_run, tmp_path):
    pytest.importorskip("xatlas")
    text = in_a_process("benchmarks/browser/meshes.py", tiny_run, tmp_path, "--triangles", 300)
    colored, textured = figures("# inside", text)
    assert textured > max(colored + 1, 18), text


@pytest.mark.usefixtures("_with_chromium")
def test_measuring(tiny_run):
    flags = ["--views", "1", "--pairs", "5"]
    text = in_a_process("benchmarks/measuring.py", tiny_run, *flags, statuses=(0, 1))
    assert figures("median #%", text)[0] < 25


@pytest.mark.usefixtures("_with_chromium")
def test_streaming_in_the_browser(tiny_run, tmp_path):
    splatkit.export(tiny_run, index := tmp_path / "lod-meta.json", steps=0)
    flags = ["--stops", "2", "--size", "64", "48"]
    text = in_a_process("benchmarks/browser/streaming.py", index, *flags)
    assert 0.2 < figures("First picture: # MB", text)[0] < 1 and figures(r"\n +2 +# ", text)[0] > 0


@pytest.mark.usefixtures("_with_chromium")
def test_live_viewer(tiny_scene):
    flags = ["--steps", "60", "--rounds", "1"]
    text = in_a_process("benchmarks/live_viewer.py", tiny_scene, *flags, statuses=(0, 1))
    assert "no viewer" in text and "1 idle tab " in text and figures("lost #%", text)[0] == 0


def test_bands_and_the_projection(benchmark, tiny_run, tiny_scene):
    flags = [tiny_run / "scene.ply", tiny_scene]
    (row,) = table(benchmark("distributed/bands.py", *flags, "--ranks", 2, "--views", 2))
    assert (
        float(row["Photos, balanced"]) >= 1
        and 40 < float(row["Bytes for each visible splat"]) <= 96
    )
    assert "SPLAT_LOAD" in benchmark("distributed/bands.py", *flags, "--views", 2, "--fit")
    rows = table(benchmark("distributed/projection.py", *flags))
    held = [float(row["GB of rows a GPU"]) for row in rows]
    assert len(held) == 8 and held == sorted(held, reverse=True)


def test_scaling_over_ranks(benchmark, tiny_run, tiny_scene):
    flags = ["--ranks", "2", "--steps", "20", "--warm-up", "20"]
    (row,) = table(benchmark("distributed/scaling.py", tiny_run / "scene.ply", tiny_scene, *flags))
    assert 50 <= float(row["Largest shard"].rstrip("%")) < 60 and float(row["MB sent a view"]) > 0


def test_the_check_of_a_cluster(tiny_run, tiny_scene):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    text = in_a_process(
        *launcher, "distributed/check.py", tiny_run / "scene.ply", tiny_scene, "--views=2"
    )
    assert "2 ranks" in text and figures("means +#", text)[0] < 1e-5


def test_needles_magnify_rounding(benchmark, tiny_run, tiny_scene, tmp_path):
    model = splatkit.load(tiny_run)
    model.log_scales[::200] = torch.tensor([2.0, -8, -8])
    splatkit.save(model, path := tmp_path / "needles.ply")
    rows = table(benchmark("distributed/rounding.py", path, tiny_scene, "--views=1"))
    errors = [[float(row[name]) for name in ("Without needles", "Error")] for row in rows]
    assert len(errors) == 2 and all(0 < few < min(1e-6, each / 10) for few, each in errors)


@pytest.mark.parametrize("seeding", [[], ["--stamp"]])
def test_paging_a_town(benchmark, tmp_path_factory, seeding):
    work = tmp_path_factory.getbasetemp() / "paged town"
    flags = [
        "--tiles",
        "2",
        "--tile-rows",
        "5000",
        "--steps",
        "40",
        "--width",
        "16",
        "--sh-degree",
        "0",
    ]
    found = json.loads(benchmark("offload/benchmark.py", work, *flags, *seeding))
    assert (found["gaussians"], found["steps"]) == (10_000, 40) and found["blocks"] >= 2


def test_the_quality_of_paging(benchmark, tiny_scene, tmp_path):
    flags = ["--downscale", "1", "--steps", "16", "--max-gaussians", "6000", "--block-rows", "64"]
    text = benchmark("offload/quality.py", tiny_scene, tmp_path, *flags)
    shuffled, in_memory, paged = figures('"psnr": #', text)
    assert figures("costs # dB", text) == pytest.approx([shuffled - in_memory], abs=0.01)
    assert paged == pytest.approx(in_memory, abs=0.3) and figures("'means': #", text)[0] < 1e-4


def test_the_probe_of_a_disk(benchmark, tmp_path):
    text = benchmark("offload/probe_disk.py", tmp_path, "--size", "12MB")
    assert figures("#M Gaussians a second", text)[0] > 0 and not list(tmp_path.iterdir())


def test_step(benchmark, tiny_scene, tiny_run):
    toy = tiny_scene, tiny_run / "scene.ply", "--downscale=1", "--steps=24", "--rounds=1"
    times = figures(" # ms a view", benchmark("benchmarks/step.py", *toy))
    assert len(times) == 5 and min(times) > 0
    counts = figures("and # of", benchmark("benchmarks/step.py", *toy, "--files"))
    assert 10 < counts[0] <= 49


def test_streaming(benchmark, tiny_scene, tiny_run, tmp_path):
    toy = "--millions", 0.004, "--steps", 0
    [row] = table(benchmark("benchmarks/streaming.py", "city", tmp_path, *toy))
    assert row["Gaussians"] == "4,000" and 0 < float(row["First picture, MB"]) < float(row["MB"])
    splatkit.save(splatkit.load(tiny_run).at(1000).with_sh_degree(0), tmp_path / "small.ply")
    toy = tmp_path, tmp_path / "small.ply", tiny_scene, "--steps", 30
    rows = table(benchmark("benchmarks/streaming.py", "tenth", *toy))
    scores = {row["Method"]: float(row["PSNR"]) for row in rows}
    assert len({row["Gaussians"] for row in rows[1:]}) == 1
    assert scores["Ours, scene"] > max(scores["Merged only"], scores["Dropped, scene"]) + 1


def test_solving(benchmark, town, tmp_path, monkeypatch):
    monkeypatch.setenv("SPLATKIT_CACHE", str(tmp_path / "cache"))
    photos = shutil.copytree(town / "images", tmp_path / "photos")
    [row] = table(benchmark("benchmarks/solving.py", photos, "--steps", 100, "--width", 50))
    assert row["Placed"] == "9" and float(row["PSNR"]) > 15


def test_panoramas(benchmark, tmp_path, monkeypatch):
    monkeypatch.setenv("SPLATKIT_CACHE", str(tmp_path / "cache"))
    rows = table(benchmark("benchmarks/panoramas.py", "--places", 6, "--width", 256, "--steps", 90))
    assert [(row["Placed"], row["Views"]) for row in rows[1:3]] == [("36", "36"), ("6", "36")]
    scores = [float(row["PSNR"]) for row in rows]
    assert min(scores) > max(12, scores[0] - 2), scores
