"""Differentiable transforms for attacking, real corruptions for scoring."""
