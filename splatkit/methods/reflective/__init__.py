"""The method `reflective`: surfels whose reflections are traced (Xie et al., "EnvGS", 2025)."""
