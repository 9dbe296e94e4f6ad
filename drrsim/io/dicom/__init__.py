"""DICOM input. Every module here imports pydicom, so import them only when a path needs them."""
