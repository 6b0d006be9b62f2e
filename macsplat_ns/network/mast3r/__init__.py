"""MASt3R (arXiv 2406.09756) and the Gaussian head of Splatt3R (arXiv 2408.13912), with their checkpoints' names."""
