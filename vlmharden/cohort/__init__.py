"""Cohorts: reading them, checking them and splitting them by patient."""
