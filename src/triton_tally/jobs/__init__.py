"""Offline jobs that run against a gateway: `tally batch` and `tally score`."""
