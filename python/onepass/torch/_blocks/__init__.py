"""Runs a module as programs of steps, where its trace shows that to be all that it does."""
