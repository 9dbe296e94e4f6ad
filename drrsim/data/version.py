"""The number that says which samples this code makes. Manifests, runs and loader positions record it."""

SAMPLES_VERSION = 2
"""Raise it with any change to the pixels, labels or keys that one recipe, cohort and seed give."""
UNRECORDED_VERSION = 1
"""That of the files that were written before it was recorded."""


def other_samples(version: object) -> str | None:
    """Why work that recorded `version`, or None, cannot go on with this code. None if it can."""
    if version == SAMPLES_VERSION:
        return None
    return (
        f"was made by a drrsim whose samples differ from this one's (samples_version "
        f"{version or UNRECORDED_VERSION}, not {SAMPLES_VERSION}), and the two kinds must not be mixed"
    )
