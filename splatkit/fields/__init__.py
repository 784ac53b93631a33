"""Neural fields: feature grids, small networks, and volume rendering."""
