"""A project's settings, for the command line and the hooks alike.

Every hooked interpreter imports this package, so it imports little.
"""
