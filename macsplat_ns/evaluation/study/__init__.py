"""Studies: named runs, each trained and scored over several seeds."""
