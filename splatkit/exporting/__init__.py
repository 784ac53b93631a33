"""Whole jobs that make a file of a model: small files, pages, meshes, videos and maps."""
