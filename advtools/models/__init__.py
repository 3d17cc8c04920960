"""One contract, one adapter a family, loading by name, and scoring."""
