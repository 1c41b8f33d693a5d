"""A store that many machines share, in a directory or a bucket."""
