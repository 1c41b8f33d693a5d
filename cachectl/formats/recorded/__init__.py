"""Files of recorded configs, which mode `record` writes and mode `replay` reads."""
