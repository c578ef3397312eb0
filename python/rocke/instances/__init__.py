"""Kernel families, under the names that rocKE programs use."""
