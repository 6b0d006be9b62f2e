"""Gaussians to pictures: gsplat on CUDA, and kernels with the same conventions on a CPU."""
