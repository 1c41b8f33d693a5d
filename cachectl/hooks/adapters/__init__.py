"""One adapter per framework. No other module knows a framework's private names.

Each offers `patch(patches)`, `adopt_existing(patches)` for objects made before the hooks came, and
`forget_tunings()`. Nothing is patched on the path of a warm launch.
"""
