"""The method `surface`: 2D Gaussians that are trained to lie on the true surfaces."""
