"""Stereo that gives each cell of a grid a slanted plane. Lengths are in baselines.

A plane is three numbers: inverse depth at the cell's centre, and its change to the next column and to the next row.
Each round offers every cell a few planes, prices them against the other photo, and chooses among them all at once, so
that neighbours share a plane unless the photos or an edge say otherwise. Planes thereby carry on through plain,
hidden and unshared parts of a photo.
"""
