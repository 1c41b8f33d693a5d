"""Compile-once: one rank of a torch process group builds, and the other ranks load its result."""
