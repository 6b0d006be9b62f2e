"""Cameras, Gaussians and the maths between them."""
