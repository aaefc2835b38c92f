"""Turns the configuration of another gateway into one of ours."""
