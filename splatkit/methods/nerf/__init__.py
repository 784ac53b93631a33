"""The method `nerf`: a radiance field on a feature grid."""
