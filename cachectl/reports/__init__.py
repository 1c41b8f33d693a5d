"""Turns typed results into text and Markdown."""
