"""tilelang's cache of kernels, tunings and device binaries."""
