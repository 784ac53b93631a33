"""A differentiable ray tracer for Gaussians, with its own bounding volume hierarchy."""
