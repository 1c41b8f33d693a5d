"""FlagGems' databases of winning configs and timings."""
