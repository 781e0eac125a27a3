"""What runs inside TensorRT-LLM's worker processes: Tally's sampler, and the hooks through which it is called.

An exception that reached the library's generation loop would stop it for every request, so no hook lets one out.
"""
