"""The Parquet container that exports, history and remotes all use. `docs/formats.md` describes it."""
