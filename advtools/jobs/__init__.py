"""Whole stages, from input files to output files."""
