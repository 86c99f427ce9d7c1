"""Bringing a new generation of keys into use, and sealing old records with it."""
