"""Rows sharded over ranks, which share the pixels too (Zhao et al., "Grendel", 2024)."""
