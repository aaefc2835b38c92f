"""Scheduling, stepping and sampling."""
