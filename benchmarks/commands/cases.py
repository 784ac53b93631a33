"""Every command and public function, as a user would call it, and what it cannot cost less than.

Commands and statements name their inputs as `inputs.py` does. `out` is an empty folder.
"""

from typing import NamedTuple


class Case(NamedTuple):
    """One job, from the shell, from Python or both.

    Attributes:
        command: the words after `splatkit`. Inputs stand in braces.
        call: the same as statements, which may use what `calls.py` sets up.
        floor: the work itself, as a sum of the methods of `floors.Floors`.
        needs: what a command must import to do that work.
        flag: given to this version alone, to leave out work that earlier ones do not do.
        status: that the command ends with.
    """

    name: str
    command: str = ""
    call: str = ""
    floor: str = "0"
    needs: str = "torch"
    flag: str = ""
    status: int = 0

    @property
    def has_sizes(self) -> bool:
        """Whether the large input is more work than the small one."""
        return bool(self.call) or not (
            self.floor == "0" or self.name in ("train photos", "fit sdf")
        )


def _info(name: str, floor: str = "") -> Case:
    return Case(f"info {name}", f"info {{{name}}}", "", floor or f"read({name})", "numpy")


def _export(name: str, model: str = "ply", floor: str = "0", **options: str) -> Case:
    flags = "".join(f" --{key} {value}" for key, value in options.items())
    keywords = "".join(f", {key}=f{value!r}" for key, value in options.items())
    return Case(
        " ".join(["export", name.removeprefix("a"), *options]),
        f"export {{{model}}} {{out}}/{name}{flags}",
        f"splatkit.export({model}, f'{{out}}/{name}'{keywords})",
        f"read({model}) + write() + {floor}",
    )


def _files(suffix: str) -> list[Case]:
    name = suffix.replace(".", "_")
    save = f"splatkit.save(model, f'{{out}}/a.{suffix}')"
    return [
        Case(f"load .{suffix}", call=f"splatkit.load({name})", floor=f"read({name}) + fill()"),
        Case(f"save .{suffix}", call=save, floor="fill() + write()"),
    ]


def _call(name: str, floor: str, call: str) -> Case:
    return Case(name, call=call, floor=floor)


_SCENE = "{trained} --scene {capture}"
_SCORING = "read(trained) + decode(photos / 8) + draw(photos / 8)"
_RASTERIZATION = """from splatkit.compat import rasterization
sh, pose = torch.cat([model.sh0[:, None], model.sh_rest], 1), camera.world_to_camera.float()
rasterization(model.means, model.quaternions, model.scales, model.opacities, sh, pose[None],
              camera.K.float()[None], camera.width, camera.height, sh_degree=3)"""
_OWN_STEP = """from splatkit.extend import Photo, blend, photometric_loss, project
rgb = blend(project(learning, camera)).image
photometric_loss(rgb, Photo(torch.zeros(rgb.shape, dtype=torch.uint8))).backward()"""
_FIELD = "field = tcnn.NetworkWithInputEncoding(3, 1, config['encoding'], config['network'])\n"
_EIKONAL = """slope, = torch.autograd.grad(field(places).sum(), places, create_graph=True)
(slope.norm(dim=1) - 1).square().mean().backward()"""
_PARTS = """encoding = tcnn.Encoding(3, tcnn.load_config(tcnn_config)['encoding'])
tcnn.Network(encoding.n_output_dims, 1, config['network'])(encoding(places)).sum().backward()
tcnn.free_temporary_memory()"""

CASES = [
    Case("help", "train --help", needs="os"),
    Case("unknown flag", "export {ply} {out}/a.ply --colour", needs="os", status=2),
    Case("missing model", "export {out}/none.ply {out}/a.spz", needs="os", status=2),
    Case("missing capture", "train --scene {out}/none --out {out}/run", needs="os", status=2),
    # The real archive would take the network.
    Case("fetch", "fetch onnx --archive {spz}", floor="read(spz)", needs="os", status=2),
    Case("doctor", "doctor --device cpu"),
    *map(_info, ("ply", "safetensors", "spz", "splat", "compressed_ply", "glb", "sog", "skz")),
    _info("capture", "headers()"),
    _info("images", "headers()"),
    *map(_export, ("a.ply", "a.safetensors", "a.spz", "a.splat", "a.compressed.ply", "a.glb")),
    *(_export(name, "trained") for name in ("a.sog", "a.skz", "a.html", "lod-meta.json")),
    _export("a.las"),
    _export("a.spz", "trained", "decode(photos / 8) + draw(photos / 4)", scene="{capture}"),
    _export("a.ply", "trained", "draw(photos)", scene="{capture}", keep="10%"),
    _export("a.tif", "trained", "draw(1)", scene="{capture}"),
    _export("a.colmap", "capture"),
    Case(
        "eval",
        f"eval {_SCENE}",
        "splatkit.evaluate(trained, capture, lpips=False)",
        _SCORING,
        flag="--no-lpips",
    ),
    Case(
        "eval lpips",
        f"eval {_SCENE} --capture.test-every 150",
        floor="read(trained) + vgg(photos // 150 + 1)",
    ),
    Case(
        "render video",
        "render {ply} --out {out}/a.mp4 --frames {frames} --width {width}",
        "splatkit.export_frames(ply, f'{out}/a.mp4', frames=frames, width=width)",
        "read(ply) + draw(frames, ply) + write()",
    ),
    Case(
        "render pictures",
        f"render {_SCENE} --out {{out}}/pictures --downscale {{downscale}}",
        floor="read(trained) + draw(photos, downscale=downscale) + write()",
    ),
    Case(
        "mesh",
        "mesh {trained} {out}/a.ply --scene {capture} --downscale {downscale}",
        "splatkit.export_mesh(trained, f'{out}/a.ply', scene=capture, downscale=downscale)",
        "read(trained) + draw(photos, downscale=downscale) + write()",
    ),
    Case("view", "view {ply} --no-open", floor="read(ply)"),
    Case(
        "train",
        "train --scene {capture} --out {out}/run --steps {steps} --downscale {downscale}",
        "splatkit.train(capture, out=f'{out}/run', steps=steps, downscale=downscale)",
        "decode(photos) + draw(3 * steps, downscale=downscale) + write()",
    ),
    Case(
        "train photos",
        "train --scene {unposed} --out {out}/run --steps {steps} --downscale {downscale}",
        floor="write()",
    ),
    Case(
        "benchmark",
        "benchmark {capture} --out {out}/a --steps {steps} --downscale {downscale} --no-lpips",
        "splatkit.benchmark([capture], f'{out}/a', steps=steps, downscale=downscale, lpips=False)",
        "decode(photos) + draw(3 * steps, downscale=downscale) + write()",
    ),
    Case("demo", "demo --out {out}/run --steps {steps}", floor="write()"),
    *(
        Case(f"synth {kind}", f"synth {kind} {{out}}/a {size}", floor="write()", needs="numpy")
        for kind in ("object", "city", "mirror", "dynamic")
        for size in ["--views {views} --width {width}" + " --frames 2" * (kind == "dynamic")]
    ),
    *(
        Case(f"fit {kind}", f"fit {kind} {{{name}}} --out {{out}}/a --steps 20", floor="write()")
        for kind, name in (("image", "photo"), ("sdf", "mesh"), ("volume", "volume"))
    ),
    *(
        case
        for suffix in ("ply", "safetensors", "spz", "splat", "compressed.ply", "glb")
        for case in _files(suffix)
    ),
    _call("load .sog", "read(sog) + fill(trained)", "splatkit.load(sog)"),
    _call("load .skz", "read(skz) + fill(trained)", "splatkit.load(skz)"),
    _call("load_scene", "headers()", "splatkit.load_scene(capture)"),
    _call("make_scene", "0", "splatkit.make_scene(pairs, points=model.means[:1000])"),
    _call("Camera", "0", "splatkit.Camera(camera.world_to_camera, camera.K, 800, 600)"),
    _call("Gaussians.at", "fill() / 10", "splatkit.Gaussians.at(model, 0.1).at_time(0)"),
    _call("transformed", "fill()", "model.transformed(camera.world_to_camera)"),
    _call("merge", "2 * fill()", "splatkit.merge([model, model])"),
    _call("render", "draw(1, ply)", "splatkit.render(model, camera)"),
    _call("gradients", "draw(3, ply)", "splatkit.render(learning, camera).rgb.sum().backward()"),
    _call("Player", "fill() + draw(1, ply)", "splatkit.Player(model).draw(camera)"),
    _call("trace", "fill()", "splatkit.trace(model, camera.position, places.detach() - 0.5)"),
    _call("rasterization", "draw(1, ply)", _RASTERIZATION),
    _call("own step", "draw(3, ply)", _OWN_STEP),
    _call("tcnn parts", "0", _PARTS),
    _call("tcnn step", "0", _FIELD + "field(places).sum().backward()"),
    _call("eikonal step", "0", _FIELD + _EIKONAL),
]
