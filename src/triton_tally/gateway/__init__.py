"""HTTP APIs over the ensemble's tensors. The gateway loads no tokenizer and counts nothing itself.

Each API is a package that translates its requests into a `Plan`, and the plan's `Delta`s into its own JSON.
`core/` does all that lies between, and imports none of them. `app.py` lists the APIs.
"""
