"""What a build uses where its options are silent, on either backend."""

from triton_tally.engines.recipe import BuildJob

MAX_BATCH_SIZE = 256


def dtype_of(job: BuildJob) -> str:
    if job.options.dtype and job.options.dtype != "auto":
        return job.options.dtype
    stated = job.config.dtype or job.config.get_text_config().dtype or "float16"
    return str(stated).removeprefix("torch.")
