"""The logic of the commands. An operation that changes the caches makes a `Plan` for the executor."""
