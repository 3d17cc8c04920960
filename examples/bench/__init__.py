"""The benchmark behind docs/results.md. ADVTOOLS_ASSETS names the folder of weights and photos."""
