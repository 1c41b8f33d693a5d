"""Code that runs inside the user's process."""
