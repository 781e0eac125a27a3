from triton_tally.engines.recipe import Built


def check(options):
    """Any machine will do."""


def build(job):
    (job.target / "step").write_text("2")
    return Built("float32", job.context_length)
