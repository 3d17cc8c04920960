"""The only code that touches HDF5, decodes images or reads labels."""
