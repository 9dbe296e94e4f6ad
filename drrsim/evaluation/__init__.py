"""Figures and reports for a run, or for a trajectory beside its reference."""
