"""The nerfstudio plugin, and the only code that imports nerfstudio."""
