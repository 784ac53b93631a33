"""The stages of a mesh: planes are found, depth is fused, holes are filled, a texture is baked."""
