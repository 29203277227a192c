"""Runs a whole transformer layer at once, and on the real tokens alone."""
