"""Rows that are larger than memory: on a disk, in a host cache, and on the device while in view."""
