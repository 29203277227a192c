"""`onepass bench-models`: whole models beside their peers."""
