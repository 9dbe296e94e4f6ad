"""Throughput and accuracy on this machine, beside other projectors."""
