"""The gateway's side of the usage database: stored keys, their limits, and the routes that report usage."""
