"""Starting the ranks of a run, and setting up each one's part of it."""
