"""Code that runs in the clients' own environments. Arguments and results are JSON."""
