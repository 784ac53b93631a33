"""The method `elastic`: one model at any size, after Liu et al., "FlexGS" (2025)."""
