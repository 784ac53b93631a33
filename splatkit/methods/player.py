"""Drawing many frames of one model, as fast as can be."""

from splatkit.methods.drawing import Player, _can_play

can_play = _can_play
__all__ = ["Player", "can_play"]
