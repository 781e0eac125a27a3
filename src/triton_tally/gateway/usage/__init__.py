"""The gateway's side of the usage ledger: stored keys, their limits, and the routes that report usage."""
