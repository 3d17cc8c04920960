"""What the kill test's child processes run."""

from advtools import stages
from advtools.jobs import fabricate


def run(stage, photos, path, options):
    fabricate.SAVE_EVERY = 0.02
    getattr(stages, stage)(photos, **options, steps=40, output=path)
