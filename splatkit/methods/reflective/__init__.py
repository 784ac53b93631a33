"""The method `reflective`: surfels whose reflections are traced (Xie et al., "EnvGS", 2025).

Rough surfaces, which show no picture to trace, get highlights from a few learned lights.
"""
