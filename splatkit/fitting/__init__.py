"""Fitting a neural field to an image, a mesh or a volume."""
