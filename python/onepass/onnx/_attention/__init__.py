"""Replaces self-attention by one node, and runs an encoder on its real tokens alone."""
