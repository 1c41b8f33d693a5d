"""The modes `record` and `replay`: keeping winning configs in files, and using them instead of tuning."""
