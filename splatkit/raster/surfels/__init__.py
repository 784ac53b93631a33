"""2D Gaussians, or surfels (Huang et al., 2024): Gaussians whose third axis is only a normal."""
