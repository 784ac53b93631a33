"""Where a run's rows live: in memory, sharded over ranks, or paged from a disk."""
