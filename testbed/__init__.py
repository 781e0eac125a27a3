"""What the tests, the benchmarks and the soak share: a local server, side environments and stand-ins."""
