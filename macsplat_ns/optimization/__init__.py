"""3D Gaussian splatting: Adam on every attribute of the Gaussians, against the photos."""
