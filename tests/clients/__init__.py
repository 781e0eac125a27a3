"""Third-party clients, unmodified, against the real server. `make test-clients` runs these."""
