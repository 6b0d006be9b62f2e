"""Structure from motion: cameras from photos or from point maps, and the graph of photos that overlap."""
