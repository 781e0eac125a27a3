"""`make soak`: many requests of every kind, then an audit of the counters, of memory and of the usage records."""
