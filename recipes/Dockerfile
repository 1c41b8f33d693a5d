# BASE has the program, its GPU stack and cachectl. The build needs no GPU.
ARG BASE
FROM ${BASE}

# The hooks stay on: without them, a stored tilelang tuning would run its old code after an edit to a helper.
ENV CACHECTL_ROOT=/opt/kernel-cache CACHECTL_MODE=track
RUN --mount=type=bind,source=kernel-cache.parquet,target=/tmp/kernel-cache.parquet \
    cachectl seed /tmp/kernel-cache.parquet --arch sm_90 --gpu "NVIDIA H200" \
    && chmod -R a+rX "$CACHECTL_ROOT"

USER 10001
CMD ["python", "serve.py"]
