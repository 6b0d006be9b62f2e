"""The backbones, semantic fusion and the Gaussian head."""
