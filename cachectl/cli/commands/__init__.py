"""One file per command: it parses its arguments, calls `Store`, and prints the result."""
