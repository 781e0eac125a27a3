"""What runs inside TensorRT-LLM's worker processes: Tally's sampler, prompt scoring, and the hooks that call them.

An exception that reached the library's generation loop would stop it for every request, so no hook lets one out.
"""
