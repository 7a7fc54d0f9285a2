"""Metrics, intervals and reports: all are functions of a predictions table."""
