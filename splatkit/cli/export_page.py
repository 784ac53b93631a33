"""`splatkit export MODEL scene.html`: the model as a .skz, inside the viewer."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from splatkit.core.errors import InputError
from splatkit.core.sizes import format_size

if TYPE_CHECKING:
    from splatkit.cli.export import Flags
    from splatkit.compress.subject import Subject


def export_page(
    subject: Subject, flags: Flags, write_model: Callable[[Subject, Flags, Path], dict[str, Any]]
) -> dict[str, Any]:
    from splatkit.core.framing import frame_model
    from splatkit.methods.drawing import as_plain_splats
    from splatkit.training.evaluation import world_camera
    from splatkit.viewer.page import model_bytes_within, write_page

    subject = replace(subject, model=as_plain_splats(subject.model, flags.out))
    scene = subject.scene
    cameras = (
        {
            view.name if flags.photo_names else f"Camera {number}": world_camera(scene, view)
            for number, view in enumerate(scene.views, 1)
        }
        if scene
        else {}
    )
    # After a crop or a merge, the cameras may look at something other than the model.
    framing = frame_model(subject.model, list(cameras.values()))
    if cameras and not subject.use_photos:
        framing = frame_model(subject.model, up=framing.up.tolist())
    with tempfile.TemporaryDirectory() as scratch:
        model_file, bare = Path(scratch, "model.skz"), Path(scratch, flags.out.name)
        if most := flags.budget.most_bytes():
            model_file.touch()
            write_page(bare, model_file, framing, cameras)
            room = model_bytes_within(most - bare.stat().st_size)
            if room <= 0:
                cause = f"is too small: the viewer alone takes {format_size(bare.stat().st_size)}"
                raise InputError(flags.budget.size_flag, cause, "Pass a larger size")
            given: dict[str, Any] = {flags.budget.size_flag.removeprefix("--"): f"{room}B"}
            flags = replace(flags, budget=replace(flags.budget, **given))
        facts = write_model(subject, flags, model_file)
        write_page(flags.out, model_file, framing, cameras)
    size = flags.out.stat().st_size
    return facts | {"bytes": size, "ratio": facts["bytes_before"] / size}
