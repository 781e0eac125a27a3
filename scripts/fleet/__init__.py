"""`make fleet`: three replicas, the router and PostgreSQL on one machine, and what must hold of them."""
