"""Fill the caches before they are needed: compile in parallel, then tune again on a quiet GPU.

The runner is `cachectl.warmup.runner`. Nothing is imported here, because every hooked process loads `slots`.
"""
