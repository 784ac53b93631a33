"""Aerial blocks that train, load and update alone (Zhang et al., "BirdNeRF", 2024)."""
