"""Captures in: any layout becomes a Scene of pinhole views and seed points."""

from typing import TYPE_CHECKING, Any

from splatkit.core.lazy import lazy_attribute
from splatkit.scenes.options import SceneOptions

if TYPE_CHECKING:
    from splatkit.scenes.cache import PhotoCache
    from splatkit.scenes.load import describe_capture, load_scene
    from splatkit.scenes.scene import Scene, View

__all__ = ["PhotoCache", "Scene", "SceneOptions", "View", "describe_capture", "load_scene"]

_HOMES = {
    "PhotoCache": "splatkit.scenes.cache",
    "Scene": "splatkit.scenes.scene",
    "View": "splatkit.scenes.scene",
    "describe_capture": "splatkit.scenes.load",
    "load_scene": "splatkit.scenes.load",
}


def __getattr__(name: str) -> Any:
    return lazy_attribute(__name__, name, _HOMES)
