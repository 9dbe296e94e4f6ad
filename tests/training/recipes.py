from drrsim.data import Recipe

# 2 mm at the isocentre, and unequal sides, which would show rows and columns that change places.
PANEL = {"shape": [104, 120], "pixel_mm": 3, "tube_angles_deg": [0, 90]}


def small_tracker(**training):
    return Recipe(
        "tracker",
        imager={"linac": PANEL},
        order={"scenes_at_once": 64},
        failures={"absent": {"probability": 0.15}},
        training={"options": {"width": 16, "binning": 2}, "steps": 700, "validations": 4, **training},
    )


def brief(recipe, steps, **training):
    return Recipe(
        recipe, order={"scenes_at_once": 16}, training={"steps": steps, "validations": 4, **training}
    )
