"""The benchmark behind `onepass bench`. It has no public Python API."""
