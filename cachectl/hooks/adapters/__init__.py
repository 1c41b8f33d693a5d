"""One adapter per framework, registered in `hooks/frameworks.py`. It patches the framework's private names.

An adapter's `__init__` lists what it patches, and offers `patch(patches)`, `adopt_existing(patches)` for
objects made before the hooks came, and `forget_tunings()`. Its other modules bring in the store, so they
are imported at the first kernel. Nothing is patched on the path of a warm launch.
"""
