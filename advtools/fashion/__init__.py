"""Clothes parsers, fabrics and naturalness losses."""
