"""What each command decides. An operation that changes something makes a `Plan` for the executor."""
