"""`make soak`: many requests of every kind, then an audit of the counters and of memory."""
