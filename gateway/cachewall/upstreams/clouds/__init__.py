"""Signing in to the clouds, and the forms in which they take calls. Their libraries are imported only when used."""
