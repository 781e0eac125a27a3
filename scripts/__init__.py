"""Launchers, benchmarks and deployment files. Run a module from the checkout: `python -m scripts.NAME`."""
