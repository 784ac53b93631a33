"""Runs the manual's commands and Python, on tiny stand-ins for their inputs and for a few steps."""

import itertools
import json
import os
import re
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

import splatkit
from splatkit.cli import view
from splatkit.cli.main import main
from splatkit.methods.context import Sample
from splatkit.scenes import load_scene, synth
from splatkit.scenes.synth import generate_scene
from splatkit.viewer.access import DEFAULT_PORT
from tests.manual.pages import GUIDES, PAGES, ROOT, name_of
from tests.scenes.sfm.test_video import write_video
from tests.test_combinations import ranks_as_threads  # noqa: F401

BLOCK = re.compile(r"```(sh|python)\n(.*?)```", re.S)
# What a test cannot run from inside itself. `.ci/run` does, or a test of the site or of the GPU.
RUN_AROUND_US = re.compile(r"pip install \.$|python scripts/run\.py ")
# Only in the reference: these need a download, a GPU or long, and most have tests of their own.
NEEDS_MORE = re.compile(r"^(curl|unzip|tar|pip|compute-sanitizer|python) |fetch|\.onnx")
WRITES = ("export", "mesh")
FIELD = "--nerf.batch 2048 --nerf.grid.log2-rows 10"


class Desk:
    """Makes what a page takes for granted, as the page names it."""

    def __init__(self, scene, run):
        self.scene, self.run = scene, run

    def provide(self, word):
        path = Path(word)
        if path.exists():
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if word == "runs/lego":
            self.command(f"splatkit train --scene data/lego --method nerf --out {word}")
        elif word.startswith("runs/"):
            shutil.copytree(self.run, Path(*path.parts[:2]), dirs_exist_ok=True)
        elif path.suffix in (".ply", ".spz"):
            splatkit.save(splatkit.load(self.run)[::8], path)
        elif word.startswith("holiday/"):
            generate_scene("city", "filmed", views=8, width=256)
            shutil.move("filmed/images", path)
        elif path.suffix == ".mp4":
            generate_scene("city", "filmed", views=8, width=256)
            frames = sorted(Path("filmed/images").iterdir())
            write_video(path, [Image.open(frame) for frame in frames])
        elif path.suffix == ".tif":
            Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 20).save(path)
        elif path.suffix == ".stl":
            trimesh.creation.icosphere(1).export(path)
        elif path.suffix == ".npy":
            np.save(path, np.random.default_rng(0).random((8, 8, 8), np.float32))
        elif path.suffix == ".json":
            key = {"camera_to_world": np.eye(4).flatten().tolist(), "fov": 50}
            path.write_text(json.dumps({"camera_path": [key, key], "fps": 24}))
        else:
            shutil.copytree(self.scene, path)

    def command(self, line):
        _, command, *words = shlex.split(line, comments=True)
        words = [word.replace("/ssd/", "") for word in words]
        named = dict(itertools.pairwise(words))
        inputs = [named.get(flag) for flag in ("--scene", "--init")]
        inputs += [named["--out"]] if "--resume" in words else []
        if command not in ("train", "synth"):
            models = list(itertools.takewhile(lambda word: word[0] != "-", words))
            inputs += models[1:] if command == "fit" else models[: 1 if command in WRITES else None]
        inputs += [word for word in words if word.endswith(".json") and "lod-meta" not in word]
        for word in filter(None, inputs):
            self.provide(word)
        shutil.rmtree("site.colmap", ignore_errors=True)
        assert main([command, *words, *_shorter(command, words).split()]) == 0, line

    def launcher(self, line):
        """On this machine alone, with stand-ins for Slurm's two programs."""
        self.provide("data/rubble")
        shutil.rmtree("runs/rubble", ignore_errors=True)
        for name in ("sbatch", "srun"):  # Both take two words, and then what they are to run.
            Path(name).write_text(f'#!/bin/sh\nshift 2\n{"bash" * (name == "sbatch")} "$@"\n')
            Path(name).chmod(0o755)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        path = os.pathsep.join([".", str(Path(sys.executable).parent), os.environ["PATH"]])
        given = {"PATH": path, "PORT": port, "RANKS_PER_HOST": "2", "SLURM_CPUS_PER_TASK": "1"}
        line = line.replace("FIRST_HOST 2", "127.0.0.1 1")
        words = shlex.split(line.replace("distributed/", f"{ROOT}/distributed/"), comments=True)
        subprocess.run([*words, "--steps", "16"], env=os.environ | given, check=True, timeout=300)
        assert Path("runs/rubble/metrics.json").is_file()

    def line(self, line, is_guide):
        if RUN_AROUND_US.match(line) or (not is_guide and NEEDS_MORE.search(line)):
            assert all((ROOT / script).is_file() for script in re.findall(r"\S+\.py", line)), line
        elif line.startswith("ssh "):  # -G reads the command, and connects to nothing.
            if shutil.which("ssh"):
                said = subprocess.check_output(["ssh", "-G", *line.split()[1:]], text=True)
                assert f"localforward {DEFAULT_PORT} [127.0.0.1]:{DEFAULT_PORT}" in said
        elif "distributed/" in line:
            self.launcher(line)
        else:
            assert line.startswith("splatkit "), line
            self.command(line)


def _shorter(command, words):
    if "--resume" in words:
        return "--steps 310"
    if "--update" in words:
        return "--steps 8"
    if command == "train":
        size = FIELD if "nerf" in words else "--max-gaussians 1500"
        replacing, port = "--overwrite" * ("--out" in words), "--port 0" * ("--viewer" in words)
        return f"--steps 8 {size} {replacing} {port}"
    if command == "synth":
        return "--width 32 " + ("--views 4 --frames 3" if "dynamic" in words else "--views 9")
    if command == "render":
        is_orbit = "orbit" in words or "orbit.mp4" in words or "cameras" in words
        return "--width 32" + " --frames 2" * is_orbit
    is_tuned = (
        words[1:2] and words[1].endswith((".skz", "lod-meta.json")) and "toys" not in words[1]
    )
    return {
        "view": "--port 0",
        "fit": "--steps 3 --batch 256",
        "export": "--steps 2" * bool(is_tuned),
    }.get(command, "")


@pytest.fixture
def desk(tiny_scene, tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SSH_CONNECTION", raising=False)
    monkeypatch.setattr(view, "open_browser", lambda _: signal.raise_signal(signal.SIGINT))
    train, generate = splatkit.train, synth.generate_scene
    few = {"views": 9, "width": 32}
    monkeypatch.setattr(splatkit, "train", lambda *a, **k: train(*a, **k | {"steps": 8}))
    monkeypatch.setattr(synth, "generate_scene", lambda *a, **k: generate(*a, **k | few))
    monkeypatch.setenv("SPLATKIT_CACHE", str(tmp_path / "cache"))
    return Desk(tiny_scene, tiny_run)


@pytest.fixture
def names(tiny_scene, tiny_run, monkeypatch, desk):
    """What the Python snippets take as given."""
    module = types.ModuleType("my_module")
    module.Labelled = runpy.run_path(str(ROOT / "examples/02_new_method.py"))["Labelled"]
    monkeypatch.setitem(sys.modules, "my_module", module)
    scene, model, rays = load_scene(tiny_scene), splatkit.load(tiny_run), torch.eye(3)
    camera = scene.views[0].camera
    network = {"otype": "FullyFusedMLP", "n_neurons": 16, "n_hidden_layers": 1}
    encoding = {"otype": "HashGrid", "log2_hashmap_size": 10}
    Path("config_hash.json").write_text(json.dumps({"encoding": encoding, "network": network}))
    return {
        "splatkit": splatkit,
        "Labelled": module.Labelled,
        "scene": scene,
        "model": model,
        "camera": camera,
        "cameras": [camera],
        "world_to_camera": camera.world_to_camera,
        "camera_to_world": np.eye(4),
        "K": camera.K,
        "sample": Sample(0, camera, scene.views[0].read()),
        "path": Path("a.sog"),
        "importance": torch.ones(len(model)),
        "my_features": torch.ones(len(model), 3),
        **dict.fromkeys(("origins", "directions", "beams", "x"), rays),
        "sensor": rays[0],
        "matrix": np.eye(4),
    }


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name_of)
def test_a_pages_commands_and_python_run(page, desk, names):
    for kind, text in BLOCK.findall(page.read_text()):
        if kind == "python":
            for word in re.findall(r'(?:load|train|load_scene|solve_capture)\("([^"]+)"', text):
                desk.provide(word)
            exec(text, names)
            continue
        for line in text.replace("\\\n", "").splitlines():
            desk.line(line, page in GUIDES)
