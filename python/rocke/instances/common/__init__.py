"""Families that every target has."""
