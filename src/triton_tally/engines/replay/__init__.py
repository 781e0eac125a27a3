"""An engine with no weights, for benchmarks and diagnosis."""
