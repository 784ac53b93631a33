"""Levenberg-Marquardt as the last stage of a run (Höllein et al., "3DGS-LM", 2024)."""
