"""The method `dynamic`: Li et al., "Spacetime Gaussians" (2024); Yuan et al., "4DGS-1K" (2025)."""
