"""`.skz`, as docs/formats/skz.md specifies it."""
